"""The Dockerfile's steps without a container engine, from nothing but the files that it copies."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.deploy.tools import CHECKOUT

PREFIX = "/opt/kvrouter"


@dataclass
class Image:
    prefix: Path
    """What stands for /opt/kvrouter."""
    environ: dict = field(default_factory=dict)
    entrypoint: list = field(default_factory=list)


def stages():
    text = (CHECKOUT / "Dockerfile").read_text().replace("\\\n", " ")
    found = []
    for line in text.splitlines():
        if line.startswith("FROM "):
            found.append([])
        elif line and not line.startswith("#"):
            found[-1].append(tuple(line.split(maxsplit=1)))
    return found


def build(folder):
    image, workdir = Image(folder / "opt"), folder / "src"
    workdir.mkdir()
    building, final = stages()
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environ["PATH"] = f"{Path(sys.executable).parent}:{environ['PATH']}"
    for instruction, text in building:
        if instruction == "COPY":
            *sources, target = text.split()
            for source in sources:
                _copy(source, workdir / target)
        elif instruction == "RUN":
            script = text.replace(PREFIX, str(image.prefix))
            subprocess.run(["sh", "-c", script], cwd=workdir, env=environ, check=True)
    shutil.rmtree(workdir)

    assert [text for instruction, text in final if instruction == "COPY"] == [
        f"--from=build {PREFIX} {PREFIX}"
    ]
    settings = dict(final)
    image.environ = dict(pair.split("=", 1) for pair in settings["ENV"].split())
    image.entrypoint = json.loads(settings["ENTRYPOINT"])
    return image


def _copy(source, target):
    assert f"!{source}" in (CHECKOUT / ".dockerignore").read_text().split(), f"{source} is not in the context"
    if (CHECKOUT / source).is_dir():
        # COPY keeps a link as a link.
        shutil.copytree(
            CHECKOUT / source, target, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    else:
        shutil.copy(CHECKOUT / source, target)
