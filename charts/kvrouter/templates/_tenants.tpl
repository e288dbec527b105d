{{/* Empty for no. With a Secret and no tenant, the list is empty, so that the first tenant restarts nothing. */}}
{{- define "kvrouter.listsTenants" -}}
{{ if or (.Values.keys.tenants).secret (hasKey .Values.config "tenants") }}yes{{ end }}
{{- end }}

{{/* Empty for no. */}}
{{- define "kvrouter.hasApiKey" -}}
{{- with .Values.keys.api }}{{ if and .enabled (or (dig "besideTenants" true .) (not (include "kvrouter.listsTenants" $))) }}yes{{ end }}{{ end }}
{{- end }}

{{/* The router refuses a whole file for one mistake. A running pod would keep its old keys, and a new one not start. */}}
{{- define "kvrouter.checkTenants" -}}
{{- if not .Values.keys.api.enabled }}
  {{- fail "with keys.api.enabled=false, removing the tenants would open the router to all. Leave it true, and set keys.api.besideTenants=false to serve only tenants" }}
{{- end }}
{{- $secret := (.Values.keys.tenants).secret }}
{{- $found := dict }}
{{- if $secret }}{{ $found = lookup "v1" "Secret" .Release.Namespace $secret }}{{ end }}
{{- /* A Secret that a controller or this release writes may get its new entries along with this upgrade. */}}
{{- $isOurs := eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found) .Release.Name }}
{{- $isFinal := and $found (not $isOurs) (not (dig "metadata" "ownerReferences" list $found)) }}
{{- $names := dict }}
{{- range $tenant := .Values.config.tenants }}
  {{- if hasKey $names .name }}
    {{- fail (printf "config.tenants lists %s twice" .name) }}
  {{- end }}
  {{- $_ := set $names .name true }}
  {{- if and (eq .name "default") (include "kvrouter.hasApiKey" $) }}
    {{- fail "the tenant default is that of keys.api; choose another name, or set keys.api.besideTenants=false" }}
  {{- end }}
  {{- /* Not in the schema, whose error would repeat the key. */}}
  {{- range get . "keys" | default list }}
    {{- if not (or (kindIs "map" .) (regexMatch "^sha256:[0-9a-fA-F]{64}$" (toString .))) }}
      {{- fail (printf "a key of tenant %s would show in the ConfigMap; put it in the Secret keys.tenants.secret, or give its digest as sha256:HEX" $tenant.name) }}
    {{- end }}
  {{- end }}
  {{- if not (hasKey . "keys") }}
    {{- if not $secret }}
      {{- fail (printf "tenant %s has no keys; name a Secret in keys.tenants.secret that has an entry %s" .name .name) }}
    {{- else if and $isFinal (not (hasKey ($found.data | default dict) .name)) }}
      {{- fail (printf "the Secret %s has no entry %s; add that tenant's key to it first" $secret .name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
