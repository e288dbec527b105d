"""From pod objects to workers, with no I/O."""

import random

import msgspec
import pytest

from router.config.worker_spec import Role, parse_spec
from router.discovery import selection
from router.discovery.pods import PodObject, read_pod
from tests.support.pods import pod_status


def pod(name="a", ports=(), annotations=(), born=1, terminating=False, on_host=False, **status):
    metadata = {
        "name": name,
        "namespace": "serving",
        "uid": f"uid-{born}-{name}",
        "creationTimestamp": f"2026-01-01T00:00:{born:02}Z",
        "deletionTimestamp": "2026-01-02T00:00:00Z" if terminating else None,
        "annotations": {"other/port": "1"}
        | {f"kvrouter/{key}": text for key, text in dict(annotations).items()},
    }
    containers = [{}, *({"ports": [{"name": name, "containerPort": number}]} for name, number in ports)]
    spec = {"containers": containers, "hostNetwork": on_host}
    return read_pod(
        msgspec.convert({"metadata": metadata, "spec": spec, "status": pod_status(**status)}, PodObject),
        Role.DECODE,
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
    assert pod(**given).spec.address.url == url


def test_annotations_are_spec_keys():
    keys = {"name": "d", "events": "5557", "connector": "lmcache", "init-port": "1:2", "alloc_port": "3:4"}
    assert pod(annotations=keys).spec == parse_spec(
        {"url": "127.0.0.1:8000", **keys}, Role.DECODE, None, "uid-1-a"
    )


@pytest.mark.parametrize(
    ("key", "text", "words"),
    [
        ("port", "0", "kvrouter/port: '0' is neither a port number nor"),
        ("port", "80/path", "kvrouter/port: '80/path'"),
        ("port", "65536", "kvrouter/port: '65536'"),
        ("events", "http://a:1", "kvrouter/events: 'http://a:1' is not a ZMQ address"),
        ("name", "a b" * 1000, "kvrouter/name: 'a b"),
        ("url", "http://elsewhere:1", "unknown annotation 'kvrouter/url'"),
        ("role", "prefill", "unknown annotation 'kvrouter/role'"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_annotation_is_named(key, text, words):
    bad = pod(annotations={key: text})
    assert (bad.spec, words in bad.problem, len(bad.problem) <= 300) == (None, True, True)


def test_long_names_stay_distinct():
    assert len({pod("x" * 252 + end, born=born).spec.id for born, end in enumerate("ab")}) == 2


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
