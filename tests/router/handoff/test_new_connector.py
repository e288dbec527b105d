"""A connector is one module. This test module defines a toy one, of which no other file knows."""

import ast
import json
import sys
from pathlib import Path

import pytest

from kvrouter.router.config.load import load_settings
from kvrouter.router.config.plugins import module_names
from kvrouter.router.config.values import ConfigError
from kvrouter.router.handoff import connectors
from kvrouter.router.handoff.connector import Advice, Connector, all_connectors
from kvrouter.router.handoff.vllm_legs import run_decode, run_prefill, serve_without_handoff
from kvrouter.router.protocol.outputs import NULL
from tests.support.doctor import faults_of, run_doctor
from tests.support.stub import reply

ROOT = Path(__file__).parents[3]


async def run(exchange):
    prefilled, experts = await run_prefill(exchange, {"kv_transfer_params": {"keep": True}})
    if prefilled.kv_transfer_params == NULL:
        return await serve_without_handoff(exchange)
    return await run_decode(exchange, experts, prefilled.kv_transfer_params, is_pushed=False)


CONNECTOR = Connector(
    display_name="Toy",
    engine="vllm",
    run=run,
    decode_serves_alone=True,
    prefill_serves_alone=False,
    metric_prefix=b"toy:",
    advice=Advice(transfer_failed="Open the toy port.", no_handoff_data="Start it with --toy-sender."),
)


@pytest.fixture
def toy(tmp_path):
    """As if this file lay in router/handoff/connectors/ as toy.py."""
    (tmp_path / "toy.py").symlink_to(__file__)

    def forget_connectors():
        module_names.cache_clear()
        all_connectors.cache_clear()

    connectors.__path__.append(str(tmp_path))
    forget_connectors()
    yield
    connectors.__path__.remove(str(tmp_path))
    sys.modules.pop(f"{connectors.__name__}.toy", None)
    forget_connectors()


async def toy_engine(rig, hands_off=True):
    """Asked to keep a prompt's KV, it returns a ticket. Given the ticket, it has the prompt cached."""

    async def complete(call):
        params = json.loads(call.body).get("kv_transfer_params")
        cached = 600 if params == {"ticket": 7} else 0
        return reply(
            {
                "choices": [{"text": "cached" if cached else "c", "finish_reason": "length"}],
                "usage": {"prompt_tokens": 600, "prompt_tokens_details": {"cached_tokens": cached}},
                "kv_transfer_params": {"ticket": 7} if hands_off and params == {"keep": True} else None,
            }
        )

    async def metrics(call):
        return reply(
            f"toy:tickets 0\nvllm:prompt_tokens_total {600 * len(stub.calls_to('/v1/completions'))}\n"
        )

    stub = await rig.stub(routes={"/v1/completions": complete, "/metrics": metrics})
    return stub


@pytest.mark.parametrize("keys", [",connector=toy", ""], ids=["given", "shown by the engine"])
async def test_a_new_connector_carries_a_request(rig, toy, keys):
    prefill, decode = await toy_engine(rig), await toy_engine(rig)
    gateway = await rig.router(prefill=[prefill.url + keys], decode=[decode.url + keys])
    await gateway.until("connector", ["toy", "toy"])
    await gateway.until("state", ["ready", "ready"])
    answer = await gateway.post(prompt=[1, 2, 3], max_tokens=5)
    assert answer.json()["choices"][0]["text"] == "cached"
    legs = [json.loads(call.body) for each in (prefill, decode) for call in each.calls_to("/v1/completions")]
    assert [(leg["max_tokens"], leg["kv_transfer_params"]) for leg in legs] == [
        (1, {"keep": True}),
        (5, {"ticket": 7}),
    ]


@pytest.mark.parametrize("hands_off", [True, False])
async def test_doctor_checks_a_new_connector(rig, toy, tokenizer_dir, hands_off):
    prefill, decode = await toy_engine(rig, hands_off), await toy_engine(rig)
    report = await run_doctor(
        prefill=[f"{prefill.url},connector=toy"], decode=[decode.url], tokenizer=str(tokenizer_dir)
    )
    passed = {check.name for check in report.checks if check.status == "pass"}
    if hands_off:
        assert passed >= {"connector", "prefill", "handoff", "decode", "transfer"}
    else:
        assert faults_of(report)["handoff", "fail"].fix == "Start it with --toy-sender."


def test_a_wrong_name_is_refused_with_the_right_ones(toy):
    with pytest.raises(ConfigError, match=r"connector: .*'tyo'.*toy"):
        load_settings({"prefill": ["127.0.0.1:1,connector=tyo"]}, {})


def lines_that_branch_on(names, source):
    """Where one of the names is compared, matched, or used as a key or a member of a set."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare():
                operands = [node.left, *node.comparators]
            case ast.Dict():
                operands = node.keys
            case ast.Set():
                operands = [node]
            case ast.Subscript():
                operands = [node.slice]
            case ast.MatchValue():
                operands = [node.value]
            case ast.Call(func=ast.Attribute(attr="get" | "startswith" | "endswith")):
                operands = node.args[:1]
            case _:
                continue
        for each in (item for operand in operands for item in getattr(operand, "elts", [operand])):
            if isinstance(each, ast.Constant) and each.value in names:
                yield each.lineno


@pytest.mark.parametrize(
    "source",
    ['a == "nixl"', 'a in ("b", "nixl")', '{"nixl": 1}', '{"nixl"}', 'a["nixl"]', 'a.startswith("nixl")'],
)
def test_a_branch_on_a_name_is_found(source):
    assert list(lines_that_branch_on({"nixl"}, source)) == [1]


def test_only_handoff_branches_on_a_connectors_name():
    allowed = (ROOT / "router/handoff", ROOT / "router/cli/simulate.py")
    files = [path for top in ("router", "state", "events") for path in (ROOT / top).rglob("*.py")]
    found = [
        f"{path.relative_to(ROOT)}:{line}"
        for path in files
        if not any(map(path.is_relative_to, allowed))
        for line in lines_that_branch_on(all_connectors().keys(), path.read_text())
    ]
    assert (found, len(files) > 100) == ([], True)
