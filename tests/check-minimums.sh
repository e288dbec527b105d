#!/usr/bin/env bash
# Installs the lowest version that pyproject.toml allows of each dependency, and runs tests that use them all.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

.venv/bin/python - >"$scratch/lowest.txt" <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["otel"]:
    name, lowest = requirement.split(">=")
    print(f"{name}=={lowest}")
PYTHON
grep -E '^(hypothesis|pytest|pytest-(asyncio|timeout|xdist)|trustme)==' constraints.txt >>"$scratch/lowest.txt"

.venv/bin/python -m venv --without-pip "$scratch/env"
.venv/bin/pip --python "$scratch/env/bin/python" install --quiet --no-compile -r "$scratch/lowest.txt" --editable .
"$scratch/env/bin/pytest" -q -n 2 -p no:cacheprovider \
  tests/router/{api/test_admin,api/test_guards,app/test_shutdown}.py \
  tests/router/{cli/test_cli,config/test_config,discovery/test_credentials,exporters/test_otel}.py \
  tests/router/tokenize/test_{api_prompts,tokenizing}.py tests/router/engines/test_chat_rules.py \
  tests/simulator/loadgen/test_files.py tests/events/test_shapes.py tests/state/redis/test_{failover,format}.py
