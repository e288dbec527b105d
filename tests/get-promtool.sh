#!/usr/bin/env bash
# Puts a real promtool at .tools/promtool, for the tests. It installs no package, so it starts no service.
# conda-forge is not tried, since its prometheus package lacks promtool.
set -euo pipefail
mkdir -p .tools
target=.tools/promtool

unpack() {
  local packages status=0
  packages=$(mktemp -d)
  (cd "$packages" && apt-get download -qq "$1" 2>/dev/null) &&
    dpkg-deb -x "$packages"/*.deb "$packages/files" &&
    install "$packages/files/usr/bin/promtool" $target 2>/dev/null || status=$?
  rm -rf "$packages"
  return $status
}

from_debian() {
  command -v apt-get >/dev/null || return 1
  # Later releases have it in a package of its own.
  unpack promtool || unpack prometheus ||
    { [ "$(id -u)" = 0 ] && apt-get update -qq && { unpack promtool || unpack prometheus; }; }
}

rm -f $target
if installed=$(command -v promtool); then
  ln -s "$installed" $target
elif ! from_debian; then
  echo "The tests need promtool. Obtain it with one of these, then run make again:" >&2
  echo "  sudo apt-get update    brew install prometheus" >&2
  exit 1
fi
$target --version
