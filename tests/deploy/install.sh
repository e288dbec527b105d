#!/usr/bin/env bash
# Puts Compose, Prometheus and Redis in .tools/deploy/bin, for `make test-deploy`. It installs no service.
set -euo pipefail
cd "$(dirname "$0")/../.."

if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
  echo "make test-deploy takes its tools from conda-forge. Install micromamba, mamba or conda, then run it again." >&2
  exit 1
fi
rm -rf .tools/deploy
"$conda" create -q -y -p "$PWD/.tools/deploy" --override-channels -c conda-forge \
  docker-compose=5.5.1 prometheus=2.34.0 redis-server >/dev/null
