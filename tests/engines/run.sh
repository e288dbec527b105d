#!/usr/bin/env bash
# Runs the tests with loopback as their only network: Mooncake and SGLang listen on every interface.
set -euo pipefail
exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh \
  "${PYTEST:-.venv/bin/pytest}" -v -s tests/engines/test_*.py "$@"
