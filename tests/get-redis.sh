#!/usr/bin/env bash
# Puts a real redis-server at .tools/redis-server, for the tests. It installs no service.
set -euo pipefail
mkdir -p .tools
target=.tools/redis-server

from_debian() {
  # Debian's server is this binary of redis-tools under another name, which decides how it acts.
  if [ ! -x /usr/bin/redis-check-rdb ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq && apt-get install -y -qq redis-tools >/dev/null
  fi
  [ -f /etc/debian_version ] && [ -x /usr/bin/redis-check-rdb ] && ln -sf /usr/bin/redis-check-rdb $target
}

from_conda_forge() {
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  "$conda" create -q -y -p "$PWD/.tools/redis" --override-channels -c conda-forge redis-server >/dev/null &&
    ln -sf "$PWD/.tools/redis/bin/redis-server" $target
}

if installed=$(command -v redis-server); then
  ln -sf "$installed" $target
elif ! from_debian && ! from_conda_forge; then
  echo "The tests need redis-server. Install it with one of these, then run make again:" >&2
  echo "  sudo apt-get install redis-tools    brew install redis    conda install -c conda-forge redis-server" >&2
  exit 1
fi
$target --version
