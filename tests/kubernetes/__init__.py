"""Discovery and the chart against a real kube-apiserver and etcd, for `make test-kubernetes` alone."""
