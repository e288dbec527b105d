{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kvrouter.serviceAccountName" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "kvrouter.labels" (list . "router") | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
{{- if and .Values.rbac.create (include "kvrouter.discovers" .) }}
{{- $namespace := include "kvrouter.enginesNamespace" . }}
{{- /* Releases of one name, in different namespaces, may watch the same engines. */}}
{{- $name := print (include "kvrouter.fullname" .) (eq $namespace .Release.Namespace | ternary "" (print "." .Release.Namespace)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "kvrouter.labels" (list . "router") | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- with .Values.discovery.inferencePool }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [{{ quote . }}]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "kvrouter.labels" (list . "router") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "kvrouter.serviceAccountName" . | quote }}
    namespace: {{ quote .Release.Namespace }}
{{- end }}
