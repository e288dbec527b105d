"""The chart, its examples and Compose keep up with the code and the manual. tests/deploy runs them."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml

from router.config.load import KEYS
from router.scheduling.policies import POLICIES

CHECKOUT = Path(__file__).parents[2]
CHART = CHECKOUT / "charts" / "kvrouter"
SET_BY_THE_CHART = r".*(port|_key|_selector)|redis|namespace|kubeconfig|lmcache_notify|shutdown_.*"


def test_the_charts_schema_offers_every_setting():
    offered = json.loads((CHART / "values.schema.json").read_text())["properties"]["config"]["properties"]
    assert offered.keys() == {"workers", *(key for key in KEYS if not re.fullmatch(SET_BY_THE_CHART, key))}
    assert set(offered["policy"]["enum"]) == set(POLICIES)


def test_the_chart_names_this_version():
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def flags_in_the_manual(command):
    text = (CHECKOUT / "docs" / "engines.md").read_text().replace("\\\n", "")
    words = shlex.split(re.search(rf"^{command} MODEL (.*)", text, re.M)[1])
    return set(re.sub(" (?!--)", "=", " ".join(words)).split())


@pytest.mark.parametrize(
    ("engine", "command", "splitting"),
    [
        ("vllm", "vllm serve", {"prefill": '"kv_role":"kv_producer"', "decode": '"kv_role":"kv_consumer"'}),
        ("sglang", ".* --model-path", {"prefill": "mode=prefill", "decode": "mode=decode"}),
    ],
)
def test_the_examples_select_engines_that_run_as_the_manual_says(engine, command, splitting):
    selectors = yaml.safe_load((CHART / "examples" / f"{engine}-values.yaml").read_text())["discovery"]
    deployments = yaml.safe_load_all((CHART / "examples" / f"{engine}-engines.yaml").read_text())
    pods = {
        ",".join(map("=".join, each["spec"]["template"]["metadata"]["labels"].items())): each["spec"][
            "template"
        ]
        for each in deployments
    }
    for role, flag in splitting.items():
        [container] = pods[selectors[f"{role}Selector"]]["spec"]["containers"]
        assert flags_in_the_manual(command) <= set(container["args"])
        assert flag in container["args"][-1]


def test_compose_runs_vllm_as_the_manual_says():
    vllm = yaml.safe_load((CHECKOUT / "docker-compose.yml").read_text())["x-vllm"]
    assert flags_in_the_manual("vllm serve") <= set(vllm["entrypoint"])
