"""Helm and Compose, run on the checkout's own files."""

import json
import os
import subprocess
from pathlib import Path

import yaml

from tests.kubernetes.cluster import CHART

CHECKOUT = Path(__file__).parents[2]
TOOLS = CHECKOUT / ".tools" / "deploy" / "bin"
_PATH = f"{TOOLS}:{CHECKOUT / '.tools' / 'kubernetes' / 'bin'}"


class RefusedError(Exception):
    """The tool's own words."""


def run(tool, *arguments, given="", **environ):
    """It sees none of this machine's variables, and so none of its clusters, profiles or keys."""
    environ = {"PATH": _PATH, "HOME": str(TOOLS.parent), "KUBECONFIG": os.devnull, **environ}
    command = [tool, *map(str, arguments)]
    ended = subprocess.run(command, input=given, env=environ, cwd=CHECKOUT, capture_output=True, text=True)
    if ended.returncode:
        raise RefusedError(ended.stdout + ended.stderr)
    return ended.stdout


def compose(*flags, **environ):
    return json.loads(run("docker-compose", *flags, "config", "--format=json", **environ))


class Manifests:
    def __init__(self, text):
        self.all = [each for each in yaml.safe_load_all(text) if each]

    def every(self, kind):
        return {each["metadata"]["name"]: each for each in self.all if each["kind"] == kind}

    def pod(self, deployment="kvrouter"):
        return self.every("Deployment")[deployment]["spec"]["template"]

    def container(self, deployment="kvrouter"):
        [container] = self.pod(deployment)["spec"]["containers"]
        return container

    @property
    def config(self):
        [text] = filter(None, (each["data"].get("config.yaml") for each in self.every("ConfigMap").values()))
        return text


def render(values="", release="kvrouter", namespace="llm"):
    return Manifests(run("helm", "template", release, CHART, "-n", namespace, "-f", "-", given=values))
