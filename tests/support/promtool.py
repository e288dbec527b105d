"""Prometheus's own checker."""

import shutil
import subprocess
from pathlib import Path

_OBTAINED = Path(__file__).parents[2] / ".tools" / "promtool"


def promtool(*arguments, text=None):
    """Its exit status, and all that it printed."""
    program = str(_OBTAINED) if _OBTAINED.exists() else shutil.which("promtool")
    assert program, "promtool is missing: run bash tests/get-promtool.sh"
    ended = subprocess.run(
        [program, *arguments], input=text, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
    )
    return ended.returncode, ended.stdout.strip()


def complaints(exposition):
    """What it cannot parse, and what breaks the naming rules."""
    status, output = promtool("check", "metrics", text=exposition)
    assert bool(status) == bool(output), (status, output)
    return output.splitlines()
