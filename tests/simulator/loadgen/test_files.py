import gzip
import json

import pytest

from kvrouter.simulator.workloads.parameters import WorkloadError
from kvrouter.simulator.workloads.plan import SHIPPED, plan_from_flags, read_plan, stage_as_json
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.stage import Stage

LINES = [
    {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]},
    {"timestamp": 0, "input_length": 1024, "output_length": 6, "hash_ids": [0, 2]},
    {"timestamp": 3000, "input_length": 1100, "output_length": 7, "hash_ids": [0, 2, 3]},
    {"timestamp": 3000, "input_length": 10, "output_length": 0, "hash_ids": [4]},
]
TRACE = "\n".join(map(json.dumps, LINES)) + "\n"
SAVED_AS = {
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines": lambda text: text.replace("\n", "\n \n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def document(params, kind="RAGWorkload", **top):
    return json.dumps({"workload": {"stages": [{"type": kind, "workload_params": params}]}, **top}, indent=1)


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        (tmp_path / "run.json").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_plan(str(tmp_path / "run.json"), flags)

    return read


@pytest.fixture
def replay(tmp_path):
    def replay(content, **flags):
        (tmp_path / "trace.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        [stage] = plan_from_flags("trace", {"trace": str(tmp_path / "trace.jsonl"), **flags}).stages
        return list(stage.requests(0))

    return replay


def test_a_trace_shares_the_blocks_that_its_ids_share(replay):
    one, two, three, four = requests = replay(TRACE)
    assert [(each.prompt_tokens, each.output_tokens) for each in requests] == [
        (600, 5),
        (1024, 6),
        (1100, 7),
        (10, 1),
    ]
    assert three.tokens()[:1024] == two.tokens()
    assert one.tokens()[:512] == two.tokens()[:512]
    assert one.tokens()[512:] != two.tokens()[512:600]
    assert four.tokens() != one.tokens()[:10]


@pytest.mark.parametrize(
    ("flags", "times"),
    [
        ({}, [0, 1.5, 3, 4.5]),
        ({"spread_ticks": False}, [0, 0, 3, 3]),
        ({"speedup": 3}, [0, 0.5, 1, 1.5]),
        ({"request_rate": 10}, [0, 0.1, 0.2, 0.3]),
        ({"time_duration_sec": 3}, [0, 1.5]),
    ],
)
def test_a_trace_is_paced(replay, flags, times):
    assert [each.arrival_s for each in replay(TRACE, **flags)] == pytest.approx(times)


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_are_read_however_they_were_saved(read, replay, form):
    assert replay(SAVED_AS[form](TRACE)) == replay(TRACE)
    assert read(SAVED_AS[form](document({"jitter": 0.5}))).stages == (Stage(RAGWorkload(jitter=0.5)),)


def test_a_file_in_another_encoding_is_refused_with_the_fix(replay):
    with pytest.raises(WorkloadError, match="line 1: this is not UTF-8 text; save it as UTF-8"):
        replay(TRACE.encode("utf-16"))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('{"timestamp": 1, "input_le', "truncated"),
        (json.dumps(LINES), "no list around them"),
        (json.dumps(LINES[0] | {"input_length": -1}), "input_length"),
        (json.dumps(LINES[0] | {"timestamp": "noon"}), "timestamp"),
        (json.dumps(LINES[0] | {"hash_ids": [0]}), "takes 2 hash_ids"),
        (json.dumps({"timestamp": 0, "input_length": 1, "hash_ids": [0]}), "output_length"),
    ],
)
def test_a_bad_trace_line_is_named(replay, line, named):
    with pytest.raises(WorkloadError, match=f"trace.jsonl, line 6: .*{named}"):
        replay(f"{TRACE}# A comment\n{line}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (document({"num_document": 5}), "stage 1: unknown key 'num_document'; did you mean 'num_documents'"),
        (document({"docs_per_request": 11}), r"docs_per_request \(11\) may not exceed num_documents \(10\)"),
        (document({"jitter": 1.5}), "jitter must be a number from 0 to 1, not 1.5"),
        (document({"jitter": 1, "arrivals": "poisson"}), "cannot go with poisson"),
        (document({"request_rate": 0}), "request_rate must be"),
        (document({"request_rate": float("nan")}), "request_rate must be"),
        (document({"total_requests": 0}), "total_requests must be .* or -1 for no limit, not 0"),
        (document({"output_tokens": True}), "output_tokens must be a whole number"),
        (document({"document_size": "16,384"}), "document_size must be a whole number"),
        (document({"document_size": 1.5}), "document_size must be a whole number"),
        (document({"jitter": 0, "Jitter": 1}), "jitter is given twice"),
        (document({}, "RAGWorklod"), "did you mean 'RAGWorkload'"),
        (document({}, "TraceWorkload"), "trace is missing"),
        (document({}, kvc_tiers=["DistributedFS"]), "kvc_tiers: DistributedFS needs CPUMemory"),
        (document({}, kvc_tiers=["CPUMem"]), "kvc_tiers: unknown type 'CPUMem'; did you mean 'CPUMemory'"),
        (document({}, kvc_tiers=[{"type": "CPUMemory", "capacity_gb": 0}]), "CPUMemory: capacity_gb must be"),
        (document({}, fleet={"prefill": 2}), "fleet: prefill and decode engines need each other"),
        (document([1]), "stage 1: expected an object"),
        ('{"workload": {"stages": []}}', "at least one stage"),
        ('{"workload": {\n"stages": [],}}', "line 2, column .* trailing commas"),
        ("{}", "workload is missing"),
    ],
)
def test_a_bad_parameter_is_named(read, content, message):
    with pytest.raises(WorkloadError, match=f"run.json.*{message}"):
        read(content)


def test_spelling_that_leaves_no_doubt_is_taken(read):
    params = {"Num-Documents": "20", "total_requests": 1e3, "time_duration_sec": None, "_note": "mine"}
    assert read(document(params, "rag")).stages == (Stage(RAGWorkload(num_documents=20), 1000),)


def test_rag_defaults(read):
    assert stage_as_json(read(document({})).stages[0])["workload_params"] == {
        "num_documents": 10,
        "document_size": 16384,
        "system_prompt_size": 1024,
        "docs_per_request": 4,
        "output_tokens": 128,
        "request_rate": 1.0,
        "arrivals": "fixed",
        "jitter": 0.0,
        "ramp_requests": 0,
        "total_requests": -1,
        "time_duration_sec": -1,
        "max_concurrent_requests": 16,
    }


def test_flags_override_a_file_whose_trace_lies_beside_it(read, tmp_path):
    (tmp_path / "day.jsonl").write_text(TRACE)
    content = document({"trace": "day.jsonl", "speedup": 2}, "TraceWorkload", fleet={"workers": 2})
    plan = read(content, request_rate=10, prefill=1, decode=3)
    assert list(plan.stages[0].requests(0))[1].arrival_s == pytest.approx(0.1)
    assert plan.fleet.counts == (1, 3, 0)
    with pytest.raises(WorkloadError, match="--num-documents needs a rag workload"):
        read(content, num_documents=3)


def test_the_shipped_configurations_differ_only_in_their_tiers():
    plans = {name: read_plan(name, {}) for name in SHIPPED}
    assert {name: [tier.name for tier in plan.kvc_tiers] for name, plan in plans.items()} == {
        "rag-hbm": [],
        "rag-hbm-dram": ["host"],
        "rag-hbm-dram-fs": ["host", "storage"],
    }
    stage = Stage(RAGWorkload(request_rate=0.25), total_requests=1000, max_concurrent_requests=1)
    assert {(plan.stages, plan.fleet.counts) for plan in plans.values()} == {((stage,), (0, 0, 2))}
