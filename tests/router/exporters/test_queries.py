"""The alert rules, the Grafana dashboard and the manual's queries, run by promtool on real series."""

import json
import re
from contextlib import AsyncExitStack
from itertools import combinations, cycle
from pathlib import Path

import pytest
import uvloop
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvrouter.router.exporters import metrics, tenant_series
from kvrouter.router.protocol.other_apis import ALL_APIS
from tests.support.fleets import split_engines
from tests.support.promtool import complaints, promtool
from tests.support.publisher import stored
from tests.support.rig import Rig, tokens
from tests.support.scrapes import RECORDED, recorded_worker, served
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[3]
RULES_FILE = ROOT / "charts/kvrouter/files/alerts.yaml"
CASES_FILE = Path(__file__).with_name("alert-cases.yaml")
RULES = [rule for group in yaml.safe_load(RULES_FILE.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads(RULES_FILE.with_name("grafana-dashboard.json").read_text())
PAGE = (ROOT / "docs/monitoring.md").read_text()
TARGET_LABELS = {"namespace", "job", "instance"}
TABLES = {
    name: table
    for each in (metrics, tenant_series)
    for name, table in vars(each).items()
    if name.endswith("_SERIES")
}
SUBJECT_LABELS = {
    "RANK_SERIES": ("worker", "role", "rank"),
    "WORKER_SERIES": ("worker", "role"),
    "SOURCE_SERIES": ("source",),
}
KEYWORDS = {"and", "or", "unless", "offset", "bool", "group_left"}
VARIABLES = {"$__rate_interval": "5m", "$namespace": ".*", "$job": ".*", "$worker": ".*"}


def filled(query):
    return re.sub(r"\$\w+", lambda found: VARIABLES[found[0]], query)


# Each with the labels that its legend shows.
QUERIES = {
    filled(target["expr"]): re.findall(r"{{(\w+)}}", target["legendFormat"])
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
} | {query: [] for query in re.findall(r"\? \| `(.*)` \|", PAGE)}


def names_in(query):
    bare = re.sub(r"{[^}]*}|\"[^\"]*\"|\[[^]]*]|\b(by|without|on) \([^)]*\)", " ", query)
    return set(re.findall(r"\b[a-z_]\w*+(?!\s*\()", bare)) - KEYWORDS


async def expositions(tokenizer_dir):
    """Of a router whose small cache has had hits, evictions and misses, and of the recorded engines."""
    async with AsyncExitStack() as stack:
        rig = Rig(stack, tokenizer_dir)
        [prefill], [decode], _ = await split_engines(rig, "nixl", num_blocks=16)
        gateway = await rig.router(prefill, decode)
        await gateway.until("state", ["ready"] * 2)
        seeds = cycle(range(3))

        async def has_had_all():
            prompt = tokens(100, next(seeds))
            await gateway.complete(prompt, stream=True, max_tokens=3)
            await gateway.until_mirrors([prefill, decode])
            await gateway.complete(prompt)
            counts = [await gateway.metric("kv_age_tokens_total", event=each) for each in ("hit", "evict")]
            return all(counts) and await gateway.metric("kv_missed_tokens_total")

        await eventually(has_had_all, within=60)
        assert (await gateway.post(prompt="Hello", model="unknown")).status_code == 404
        return (await gateway.admin.get("/metrics")).text, await served(*map(recorded_worker, RECORDED))


@pytest.fixture(scope="module")
def texts(tokenizer_dir):
    return uvloop.run(expositions(tokenizer_dir))


@pytest.fixture(scope="module")
def samples(texts):
    """By name: the labels and value of each, and whether it is a gauge."""
    found = {}
    labels_of = {
        f"kvrouter_{series.name}": series.labels + SUBJECT_LABELS.get(name, ())
        for name, table in TABLES.items()
        for series in table
    }
    for family in text_string_to_metric_families("".join(texts)):
        is_gauge = family.type == "gauge"
        for sample in family.samples:
            found.setdefault(sample.name, []).append((sample.labels, sample.value, is_gauge))
        name = family.name + "_total" * (family.type == "counter")
        if not family.samples and name in labels_of:  # Nothing has gone wrong in this way.
            found[name] = [(dict.fromkeys(labels_of[name], "some"), 1, is_gauge)]
    return found


def evaluate(tmp_path, series, checks):
    """Each check is a query and a minute at which its one value must be 1."""
    tests = [
        {"expr": query, "eval_time": f"{minute}m", "exp_samples": [{"labels": "{}", "value": 1}]}
        for query, minute in checks
    ]
    cases = {"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": tests}]}
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    status, output = promtool("test", "rules", tmp_path / "cases.json")
    assert status == 0, output


def course(name, labels, value, is_gauge, start=0):
    """Steady from the minute `start`, and above 0."""
    pairs = ", ".join(f"{label}={json.dumps(text)}" for label, text in labels.items())
    level = abs(value) + (0 if name.endswith("_bucket") and value else 1)
    values = f"{level}x{20 - start}" if is_gauge else f"{level * (start + 20)}+{level}x{20 - start}"
    return {"series": f"{name}{{{pairs}}}", "values": "_ " * start + values}


def test_promtool_accepts_both_expositions_and_they_share_no_name_but_the_processes(texts):
    assert [complaints(text) for text in texts] == [[], []]
    ours, theirs = (set(re.findall(r"^# TYPE (\S+)", text, re.MULTILINE)) for text in texts)
    assert all(name.startswith("process_") for name in ours & theirs)


def test_every_series_that_is_named_exists(samples):
    variables = [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    named = set().union(*map(names_in, [*QUERIES, *(rule["expr"] for rule in RULES)]))
    named |= set(re.findall(r"kvrouter_\w+|num_\w+", f"{variables} {RULES} {PAGE}")) - {"kvrouter_kv_"}
    assert {"kvrouter_kv_age_seconds_bucket", "kv_transfer_bytes_sum", "kvrouter_replicas"} < named
    assert named - samples.keys() == set()


def test_every_query_gives_the_labels_of_its_legend_and_no_replica_doubles_a_workers_figure(
    samples, tmp_path
):
    """One replica is scraped for ten minutes, and then a second too."""
    names = set().union(*map(names_in, QUERIES))
    repeated = {name for name in names if not name.startswith("kvrouter_")} | {
        f"kvrouter_{name}"
        for name in (
            *("active_blocks", "cached_blocks", "pending_prefill_tokens", "worker_state", "worker_warning"),
            *("event_gaps_total", "index_resets_total"),
        )
    }
    series = [
        course(name, labels | {"instance": instance}, value, is_gauge, start)
        for name in names
        for labels, value, is_gauge in samples[name]
        for instance, start in [("a", 0), ("b", 11)][: 1 + (name in repeated)]
    ]
    checks = []
    for query, legend in QUERIES.items():
        # `or vector(0)` would hide a query that finds nothing.
        found = query if "vector(0))" in query else query.removesuffix(" or vector(0)")
        for label in legend:
            marked = f'label_replace({found}, "has", "it", "{label}", ".+")'
            found = f'({marked} and on (has) label_replace(vector(1), "has", "it", "", ""))'
            found = f'label_replace({found}, "has", "", "", "")'
        checks.append((f"count(({found}) >= 0) > bool 0", 20))
        if names_in(query) <= repeated:
            total = f"sum(({query}) >= 0)"
            checks.append((f"abs({total} / last_over_time({total}[1m:1m] offset 10m) - 1) < bool 1e-6", 20))
    assert len(checks) > len(QUERIES) + 20 > 80
    evaluate(tmp_path, series, checks)


def test_every_counter_that_a_query_reads_starts_at_zero_with_the_values_in_the_manual(samples):
    queried = set().union(*map(names_in, [*QUERIES, *(rule["expr"] for rule in RULES)]))
    counters = [
        series
        for table in TABLES.values()
        for series in table
        if series.labels and series.name.endswith("_total") and f"kvrouter_{series.name}" in queried
    ]
    assert len(counters) >= 10
    manual = (ROOT / "docs/metrics.md").read_text()
    for series in counters:
        found = samples[f"kvrouter_{series.name}"]
        assert any(value == 0 for _, value, _ in found), series.name
        meaning = re.search(rf"^\| `{series.name}` \|[^|]*\|(.*)", manual, re.MULTILINE)[1]
        documented = set(re.findall(r"`([a-z_]+)(?<!_total)`", meaning)) - {"code", "usage", "other"}
        served_values = {labels[series.labels[-1]] for labels, _, _ in found}
        assert documented <= served_values, f"add the rest of {series.name} to telemetry/label_values.py"


async def test_three_resets_of_different_kinds_raise_the_alert(rig, tmp_path):
    gateway, publisher = await rig.scripted(replay=False)

    async def resets():
        text = (await gateway.admin.get("/metrics")).text
        return dict(re.findall(r"^(kvrouter_index_resets_total.*) (.*)", text, re.MULTILINE))

    await gateway.until_applied(publisher.send(stored([1], range(4))))
    before = await resets()
    for _ in range(2):
        publisher.send(stored([2], range(4)), live=False)
        await gateway.until_applied(publisher.send(stored([3], range(4))))
    publisher.send_payload(b"\xc1")
    await eventually(lambda: gateway.metric("index_resets_total", reason="corrupt_batch"))
    series = [
        {"series": name, "values": f"{before.get(name, '_')} " * 20 + f"{count}x20"}
        for name, count in (await resets()).items()
    ]
    [rule] = [rule for rule in RULES if rule["alert"] == "KvrouterIndexResets"]
    evaluate(tmp_path, series, [(f"count({rule['expr']})", 35)])


@pytest.mark.parametrize("name", ["num_retracted_requests_total", "kv_transfer_failures_total"])
def test_an_engines_first_failure_is_drawn_but_not_the_old_ones_of_a_worker_that_joins(tmp_path, name):
    [query] = [query for query in QUERIES if name in query]
    courses = {
        ("num_requests_running", "known"): "1x20",
        (name, "known"): "_ " * 10 + "1x10",
        ("num_requests_running", "joining"): "_ " * 10 + "1x10",
        (name, "joining"): "_ " * 10 + "50x10",
    }
    series = [
        {"series": f'{each}{{worker="{worker}", engine_kind="sglang"}}', "values": values}
        for (each, worker), values in courses.items()
    ]
    evaluate(tmp_path, series, [(f"round(sum({query}) * 300)", 12), (f"sum({query}) == bool 0", 18)])


async def test_every_query_of_client_requests_covers_the_clients_routes_and_no_other(rig):
    queries = [*QUERIES, *(rule["expr"] for rule in RULES)]
    (left_out,) = set(re.findall(r'route[!=~]+"([^"]*)"', " ".join(queries)))
    routes = (await (await rig.router(ready=False)).admin.get("/openapi.json")).json()["paths"]
    kept = {route for route in routes if not re.fullmatch(left_out, route)}
    assert kept == {route for route in routes if route in ALL_APIS or route.startswith("/v1/")}


def test_no_query_merges_the_buckets_of_different_engines():
    for query in [*QUERIES, *(rule["expr"] for rule in RULES)]:
        if any(name.endswith("_bucket") and not name.startswith("kvrouter_") for name in names_in(query)):
            groupings = re.findall(r"\b(?:sum|max|min|avg)\b(?: by \(([^)]*)\))?", query)
            assert all("worker" in each for each in groupings), query


def test_the_panels_are_apart_and_use_the_chosen_source():
    def cells(x, y, w, h):
        return {(column, row) for column in range(x, x + w) for row in range(y, y + h)}

    panels = DASHBOARD["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    assert not any(a & b for a, b in combinations([cells(**panel["gridPos"]) for panel in panels], 2))
    assert {panel["datasource"]["uid"] for panel in panels if "targets" in panel} == {"${datasource}"}


def test_the_alerts_are_accepted_and_fire_when_they_should():
    for arguments in (("check", "rules", RULES_FILE), ("test", "rules", CASES_FILE)):
        status, output = promtool(*arguments)
        assert status == 0, output
    assert set(re.findall(r'alertname="(\w+)"', CASES_FILE.read_text())) == {rule["alert"] for rule in RULES}


def test_the_alerts_cases_have_the_real_series_labels(samples):
    for case in yaml.safe_load(CASES_FILE.read_text())["tests"]:
        for given in case["input_series"]:
            name, _, labels = given["series"].partition("{")
            used = set(re.findall(r"(\w+)=", labels)) - TARGET_LABELS
            assert used <= {label for real, _, _ in samples[name] for label in real}, given["series"]


def test_the_page_lists_exactly_the_alerts():
    listed = re.findall(r"^\| `(Kvrouter\w+)` \| (\w+) \| ?(\w*) \|", PAGE, re.MULTILINE)
    assert listed == [(rule["alert"], rule["labels"]["severity"], rule.get("for", "")) for rule in RULES]
