"""How to name this program in a command that we suggest."""

import shlex
import shutil
import sys
from pathlib import Path


def program_name() -> str:
    """`kvrouter` if PATH finds this very program, and otherwise its full path, as under `make demo`."""
    own, on_path = Path(sys.argv[0]).resolve(), shutil.which("kvrouter")
    return "kvrouter" if on_path and Path(on_path).resolve() == own else shlex.quote(str(own))
