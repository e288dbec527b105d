#!/usr/bin/env bash
# Installs the routers that the benchmarks compare against, each in an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."

install() {
  "${PYTHON:-python3}" -m venv ".peers/$1"
  ".peers/$1/bin/python" -m pip install --quiet "${@:2}"
}

install vllm-router vllm-router==0.1.17
install dynamo ai-dynamo-runtime==1.6.1
