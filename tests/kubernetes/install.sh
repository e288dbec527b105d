#!/usr/bin/env bash
# Puts kube-apiserver, etcd and helm in .tools/kubernetes/bin, from conda-forge. It installs no service.
set -euo pipefail
cd "$(dirname "$0")/../.."
prefix=$PWD/.tools/kubernetes

if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
  echo "These tests get kube-apiserver, etcd and helm from conda-forge. Install micromamba, mamba or conda." >&2
  exit 1
fi
rm -rf "$prefix"
"$conda" create -q -y -p "$prefix" --override-channels -c conda-forge \
  'kubernetes-server=1.34' etcd kubernetes-helm >/dev/null
"$prefix/bin/kube-apiserver" --version
