"""From pod objects to workers, with no I/O."""

import random

import msgspec
import pytest

from kvrouter.router.config.worker_spec import Role, parse_spec
from kvrouter.router.discovery import selection
from kvrouter.router.discovery.pods import PodObject, read_pod
from kvrouter.router.engines.endpoints import configured_source, event_host
from tests.support.pods import pod_status


def pod(
    name="a", ports=(), annotations=(), born=1, terminating=False, on_host=False, labels=(), ips=(), **status
):
    metadata = {
        "name": name,
        "namespace": "serving",
        "uid": f"uid-{born}-{name}",
        "labels": dict(labels),
        "creationTimestamp": f"2026-01-01T00:00:{born:02}Z",
        "deletionTimestamp": "2026-01-02T00:00:00Z" if terminating else None,
        "annotations": {"other/port": "1"}
        | {f"kvrouter/{key}": text for key, text in dict(annotations).items()},
    }
    containers = [{}, *({"ports": [{"name": name, "containerPort": number}]} for name, number in ports)]
    spec = {"containers": containers, "hostNetwork": on_host}
    status = pod_status(**status) | {"podIPs": [{"ip": ip} for ip in ips]}
    return read_pod(
        msgspec.convert({"metadata": metadata, "spec": spec, "status": status}, PodObject), Role.DECODE
    )


def outcome(pods, configured=()):
    """It must be the same in any order."""
    outcomes = [
        selection.select({Role.DECODE: random.Random(seed).sample(pods, len(pods))}, configured)
        for seed in range(8)
    ]
    chosen, skipped = outcomes[0]
    assert outcomes == [outcomes[0]] * 8
    return sorted(each.spec.defined_in.partition("/")[2] for each in chosen), {
        each.pod: each.reason for each in skipped
    }


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ({}, "http://127.0.0.1:8000"),
        ({"ip": "::1"}, "http://[::1]:8000"),
        ({"ports": [("zmq", 5557), ("", 9000)]}, "http://127.0.0.1:5557"),
        ({"ports": [("zmq", 5557), ("http", 9000)]}, "http://127.0.0.1:9000"),
        ({"ports": [("http", 9000)], "annotations": {"port": " 30000\n"}}, "http://127.0.0.1:30000"),
        ({"ports": [("http", 9000), ("api", 9001)], "annotations": {"port": "api"}}, "http://127.0.0.1:9001"),
        ({"ports": [("http", 9000)], "annotations": {"port": ""}}, "http://127.0.0.1:9000"),
    ],
)
def test_the_address(given, url):
    assert pod(**given).specs[0].address.url == url


def specs_of(*pods):
    return [each.spec for each in selection.select({Role.DECODE: pods}, ())[0]]


@pytest.mark.parametrize(
    ("ports", "annotations", "expected"),
    [
        ([("rank0", 8000), ("rank1", 8001), ("nixl", 5600)], {}, [8000, 8001]),
        ([("zmq", 5557), ("http-0", 9000), ("http-1", 9100), ("http-metrics", 9001)], {}, [9000, 9100]),
        ([("", 8000), ("", 8001), ("", 5557), ("", 8003)], {}, [8000, 8001]),
        ([("http", 8000), ("http-1", 8001)], {"port": "http"}, [8000]),
        ([("http", 8000), ("http-1", 8001)], {"init_port": "1", "alloc_port": "2"}, [8000]),
        ([("api", 9000)], {"port": "api, 8000-8002"}, [9000, 8000, 8001, 8002]),
    ],
)
def test_each_serving_port_is_a_worker(ports, annotations, expected):
    found = {spec.id: spec.address.port for spec in specs_of(pod(ports=ports, annotations=annotations))}
    assert found == {"a": expected[0]} | {f"a-{port}": port for port in expected[1:]}


def test_each_serving_port_has_its_own_event_port():
    specs = specs_of(pod(annotations={"port": "8000:8001", "events": "5557", "replay": "off"}))
    assert [(spec.events, spec.replay) for spec in specs] == [
        ("tcp://*:5557", "off"),
        ("tcp://*:5558", "off"),
    ]


def test_a_dual_stack_pod_is_asked_for_events_over_ipv4():
    spec = pod(ip="fd00::1", ips=["fd00::1", "10.0.0.1"], annotations={"events": "5557"}).specs[0]
    assert (spec.address.host, event_host(spec)) == ("fd00::1", "10.0.0.1")
    assert configured_source(spec, 0, None).endpoint == "tcp://10.0.0.1:5557"


def test_annotations_are_spec_keys():
    keys = {"name": "d", "events": "5557", "connector": "lmcache", "init-port": "1:2", "alloc_port": "3:4"}
    assert pod(annotations=keys).specs[0] == parse_spec(
        {"url": "127.0.0.1:8000", **keys}, Role.DECODE, None, "uid-1-a"
    )


@pytest.mark.parametrize(
    ("key", "text", "words"),
    [
        ("port", "0", "kvrouter/port: '0' is neither a port number nor"),
        ("port", "80/path", "kvrouter/port: '80/path'"),
        ("port", "65536", "kvrouter/port: '65536'"),
        ("port", "8001-8000", "kvrouter/port: '8001-8000'"),
        ("port", "1-65535", "at most 64 serving ports"),
        ("nodes", "gpu2:8000", "kvrouter/nodes: 'gpu2:8000' is not a list of hosts"),
        ("events", "http://a:1", "kvrouter/events: 'http://a:1' is not a ZMQ address"),
        ("name", "a b" * 1000, "kvrouter/name: 'a b"),
        ("url", "http://elsewhere:1", "unknown annotation 'kvrouter/url'"),
        ("role", "prefill", "unknown annotation 'kvrouter/role'"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_annotation_is_named(key, text, words):
    bad = pod(annotations={key: text})
    reason, detail = bad.problem
    assert (bad.specs, reason, words in detail, len(detail) <= 300) == ((), "bad_annotation", True, True)


def test_long_names_stay_distinct():
    assert len({pod("x" * 252 + end, born=born).specs[0].id for born, end in enumerate("ab")}) == 2


@pytest.mark.parametrize(
    ("old", "new", "winner"),
    [
        ({}, {}, "new"),
        ({"terminating": True}, {"ready": False}, "new"),
        ({"ready": False}, {"ready": False}, "new"),
        ({}, {"ready": False}, "old"),
        ({"on_host": True}, {"on_host": True}, "old"),
        ({"on_host": True, "terminating": True}, {"on_host": True}, "new"),
    ],
)
def test_one_pod_gets_an_address_that_two_show(old, new, winner):
    [loser] = {"old", "new"} - {winner}
    assert outcome([pod("old", born=1, **old), pod("new", born=2, **new)]) == (
        [winner],
        {loser: "address_taken"},
    )


def test_a_name_stays_with_the_configuration_then_its_own_pod_then_the_oldest():
    asks = {"a": "fixed", "b": "c", "c": "c", "d": "shared", "e": "shared"}
    pods = [
        pod(name, [("http", born)], {"name": wanted}, born)
        for born, (name, wanted) in enumerate(asks.items(), 1)
    ]
    configured = [parse_spec({"url": "127.0.0.1:99", "name": "fixed"}, None, "--worker")]
    assert outcome(pods, configured) == (["c", "d"], dict.fromkeys("abe", "name_taken"))


def test_a_full_fleet_keeps_its_oldest_pods(monkeypatch):
    monkeypatch.setattr(selection, "MAX_WORKERS", 2)
    pods = [pod(name, [("http", born)], born=born) for born, name in enumerate("cba", 1)]
    assert outcome(pods) == (["b", "c"], {"a": "fleet_full"})
