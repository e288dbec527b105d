#!/usr/bin/env bash
# Shows that kvrouter runs when it is installed with nothing but its own declared dependencies.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# This builds the sdist, and then the wheel from the sdist, so that both are checked.
"$checkout/.venv/bin/python" -m build --outdir dist "$checkout" >/dev/null
for source in dist/*.whl "git+file://$checkout"; do
  "$checkout/.venv/bin/python" -m venv --clear env
  env/bin/pip install --quiet --no-compile --constraint "$checkout/constraints.txt" "$source"
  env/bin/python - <<'PYTHON'
from importlib.metadata import files

names = {path.parts[0] for path in files("kvrouter") if not path.parts[0].endswith(".dist-info")} - {".."}
assert names == {"kvrouter"}, f"only kvrouter may be installed at the top level, not {sorted(names)}"
PYTHON
  env/bin/kvrouter demo --port 0 --duration 5 | tee demo.log | tail -n 1
  grep -Eq 'decode-[12] .* [1-9][0-9]*%$' demo.log
  echo "the demo shows cache hits when installed from $source"
done
