#!/usr/bin/env bash
# Links a Chromium at .tools/chromium, for the dashboard's tests. Playwright's own download is not used.
set -euo pipefail
mkdir -p .tools
target=.tools/chromium

find_installed() {
  local name
  for name in chromium chromium-browser google-chrome "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"; do
    command -v "$name" && return
  done
}

from_debian() {
  [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get update -qq &&
    apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
}

if ! find_installed >/dev/null && ! from_debian; then
  echo "The tests need Chromium or Chrome. Install it with one of these, then run make again:" >&2
  echo "  sudo apt-get install chromium    sudo dnf install chromium    brew install --cask google-chrome" >&2
  exit 1
fi
ln -sf "$(find_installed)" $target
"$(readlink $target)" --version
