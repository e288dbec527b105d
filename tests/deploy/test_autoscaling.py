"""The chart's ScaledObjects, and what Prometheus answers to their queries."""

import pytest
import yaml

from tests.deploy.tools import RefusedError, render
from tests.support.promtool import promtool

MODEL = 'Qwen/Qwen3-32B "fp8" \\d'
DECODE = {"name": "vllm-decode", "model": MODEL, "role": "decode", "maxReplicas": 8}
PREFILL = DECODE | {"name": "vllm-prefill", "role": "prefill"}


def scaled(*targets, monitored=True, **more):
    scaling = {"prometheus": {"serverAddress": "http://prometheus:9090"}, "targets": list(targets), **more}
    discovery = {"workerSelector": "app=vllm", "namespace": "gpus"}
    values = {"autoscaling": scaling, "serviceMonitor": {"enabled": monitored}, "discovery": discovery}
    return render(yaml.safe_dump(values)).every("ScaledObject")


def query_of(scaled_object):
    return scaled_object["spec"]["triggers"][0]["metadata"]["query"]


def test_each_target_is_scaled_where_it_runs_and_never_for_want_of_a_figure():
    groups = PREFILL | {"kind": "LeaderWorkerSet", "name": "p" * 63, "minReplicas": 2, "workersPerReplica": 8}
    found = []
    for name, each in scaled(DECODE, groups).items():
        spec = each["spec"]
        [trigger] = spec["triggers"]
        assert (each["metadata"]["namespace"], len(f"keda-hpa-{name}") <= 63) == ("gpus", True)
        assert (trigger["metadata"]["ignoreNullValues"], "fallback" in spec) == ("false", False)
        found.append(
            (*spec["scaleTargetRef"].values(), spec["minReplicaCount"], trigger["metadata"]["threshold"])
        )
    assert found == [
        ("apps/v1", "Deployment", "vllm-decode", 1, "1"),
        ("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "p" * 63, 2, "8"),
    ]


def test_the_query_gives_one_figure_for_this_fleet_or_none(tmp_path):
    def series(values, **differing):
        labels = {"namespace": "llm", "job": "kvrouter-admin", "model": MODEL, "role": "decode"} | differing
        matchers = ",".join(f"{name}=`{value}`" for name, value in labels.items())
        return {"series": f"kvrouter_desired_workers{{{matchers}}}", "values": values}

    query = query_of(scaled(DECODE)["vllm-decode"])
    # Nothing is learnt, then one router has a figure, then both, and then both are restarted.
    expected = [None, 4, 5, 3, None]
    case = {
        "interval": "1m",
        "input_series": [
            series("_ 4 4 3 stale", instance="a"),
            series("_ _ 5 3 stale", instance="b"),
            *(series("9x4", **{label: "other"}) for label in ("namespace", "job", "model", "role")),
        ],
        "promql_expr_test": [
            {"expr": query, "eval_time": f"{minute}m", "exp_samples": [{"value": value}] if value else []}
            for minute, value in enumerate(expected)
        ],
    }
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    status, output = promtool("test", "rules", tmp_path / "cases.yaml")
    assert status == 0, output


def test_another_prometheus_may_label_the_series_in_its_own_way():
    [each] = scaled(DECODE | {"model": "m"}, monitored=False, seriesLabels={"job": "routers"}).values()
    assert query_of(each) == 'max(kvrouter_desired_workers{job="routers",model="m",role="decode"})'


@pytest.mark.parametrize(
    ("targets", "more", "named"),
    [
        ([DECODE], {"monitored": False}, "serviceMonitor.enabled"),
        ([DECODE], {"prometheus": {"serverAddress": ""}}, "serverAddress"),
        (
            [DECODE],
            {"prometheus": {"serverAddress": "http://p", "ignoreNullValues": "true"}},
            "ignoreNullValues",
        ),
        ([DECODE | {"minReplicas": 0}], {}, "/autoscaling/targets/0/minReplicas"),
        ([DECODE | {"minReplicas": 9}], {}, "above its maxReplicas"),
        ([DECODE | {"role": "both"}], {}, "/autoscaling/targets/0/role"),
        ([DECODE, DECODE | {"name": "canary"}], {}, "would each be scaled"),
        ([DECODE, PREFILL | {"name": "vllm-decode"}], {}, "lists vllm-decode twice"),
    ],
)
def test_bad_values_are_refused_by_name(targets, more, named):
    with pytest.raises(RefusedError, match=named):
        scaled(*targets, **more)
