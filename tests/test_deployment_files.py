"""The chart, its examples and Compose keep up with the code and the manual. tests/deploy runs them."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml

from kvrouter.router.config import tenants
from kvrouter.router.config.load import _FILE_KEYS, load_settings
from kvrouter.router.config.settings import SCALARS
from kvrouter.router.config.values import seconds
from kvrouter.router.scheduling.policies import POLICIES

CHECKOUT = Path(__file__).parents[1]
CHART = CHECKOUT / "charts" / "kvrouter"
SET_BY_THE_CHART = (
    r".*(port|_key|_selector|_pool|_cert)|redis|namespace|kubeconfig|lmcache_notify|shutdown_.*"
)


def test_the_charts_schema_offers_every_setting():
    schema = json.loads((CHART / "values.schema.json").read_text())
    offered = schema["properties"]["config"]["properties"]
    assert schema["definitions"]["tenant"]["properties"].keys() == set(tenants._FIELDS)
    assert offered.keys() == {key for key in _FILE_KEYS if not re.fullmatch(SET_BY_THE_CHART, key)}
    assert set(offered["policy"]["enum"]) == set(POLICIES)


@pytest.mark.parametrize(
    ("metavar", "kind", "good", "bad"),
    [
        ("SECONDS", "seconds", ["5", "0.5s", "500ms", "2m", "1h", "1h30m"], ["0", "0m", "2x", "1h30"]),
        ("BYTES", "size", ["4096", "64MiB", "64Mi", "0.5 GiB", "500kB"], ["0", "0MiB", "1.5", "64 megs"]),
    ],
)
def test_the_schema_and_the_router_take_the_same_units(metavar, kind, good, bad):
    schema = json.loads((CHART / "values.schema.json").read_text())
    offered = schema["properties"]["config"]["properties"]
    keys = [key for key in offered if key in SCALARS and SCALARS[key].metadata["metavar"] == metavar]
    assert {offered[key]["$ref"] for key in keys} == {f"#/definitions/{kind}"}
    assert [each for each in good + bad if re.search(schema["definitions"][kind]["pattern"], each)] == good
    for key in keys:
        assert all(SCALARS[key].metadata["parse"](each) > 0 for each in good)


def test_a_rollout_lets_a_reply_of_ten_minutes_finish_however_the_router_is_run():
    settings = load_settings({}, {})
    chart = yaml.safe_load((CHART / "values.yaml").read_text())
    defaults = re.sub(r"\$\{\w+:-(\w+)\}", r"\1", (CHECKOUT / "docker-compose.yml").read_text())
    router = yaml.safe_load(defaults)["x-router"]
    in_compose = seconds(router["environment"]["KVROUTER_SHUTDOWN_GRACE"])
    assert settings.shutdown_grace == chart["shutdown"]["graceSeconds"] == in_compose == 600
    assert seconds(router["stop_grace_period"]) > settings.shutdown_delay + in_compose + 10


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
