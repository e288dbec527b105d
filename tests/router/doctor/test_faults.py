"""Doctor names each fault, and its fix. All are in one fleet, where each has a model of its own."""

from dataclasses import dataclass, field

from kvrouter.router.doctor.logs import EngineLog
from kvrouter.simulator.faults import Faults
from kvrouter.simulator.tokenizer import write_tokenizer
from tests.support.doctor import faults_of, run_doctor
from tests.support.rig import free_port

LMCACHE = {"connector": "lmcache"}
SGLANG = {"kind": "sglang"}
FAILS, IGNORES = {"fail_status": 500}, {"ignore_transfers": True}


@dataclass
class Case:
    """Each role has its settings and faults. `found` is all that may be found: its role, words and fix."""

    found: dict[str, tuple[str, str, str]]
    both: dict = field(default_factory=dict)
    prefill: dict | None = None
    decode: dict | None = None
    worker: dict | None = None

    @property
    def roles(self):
        if self.worker is not None:
            return {"worker": self.worker}
        return {"prefill": self.prefill or {}, "decode": self.decode or {}}


def recomputes(connector, fix):
    found = {"transfer fail": ("decode", "silently recomputed the prompt: 0 of", fix)}
    return Case(found, {"connector": connector}, decode=IGNORES)


CASES = {
    "failed-prefill": Case({"prefill fail": ("prefill", "500: Injected failure", "--log")}, prefill=FAILS),
    "failed-sglang-prefill": Case({"prefill fail": ("prefill", "500", "--log")}, SGLANG, prefill=FAILS),
    "no-handoff-data": Case(
        {"handoff fail": ("prefill", "no hand-off data", "kv_producer")}, prefill={"no_handoff_params": True}
    ),
    "no-bootstrap": Case(
        {"handoff fail": ("prefill", "no Mooncake bootstrap server", "bootstrap_port")},
        {"connector": "mooncake"},
        prefill={"spec": lambda engine: f"{engine.url},connector=mooncake,bootstrap_port={free_port()}"},
    ),
    "no-notice": Case(
        {"notice fail": ("prefill", "nothing shows that the KV reached", "pd_peer_init_port")},
        LMCACHE,
        prefill={"drop_notices": True},
    ),
    "stray-notice": Case(
        {"notice fail": ("prefill", "the KV reached", "pd_proxy_port")},
        LMCACHE,
        prefill={"lmcache_notify": None},
    ),
    "failed-decode": Case({"decode fail": ("decode", "without a hand-off failed", "--log")}, decode=FAILS),
    "failed-sglang-decode": Case({"decode fail": ("decode", "500", "--log")}, SGLANG, decode=FAILS),
    "failed-transfer": Case(
        {"transfer fail": ("decode", "serves alone, but not after", "VLLM_NIXL_SIDE_CHANNEL_HOST")},
        decode={"fail_transfers": True},
    ),
    "failed-sglang-transfer": Case(
        {"transfer fail": ("decode", "handshake failed", "--disaggregation-bootstrap-port")},
        SGLANG,
        prefill={"spec": lambda engine: f"{engine.url},bootstrap_port={free_port()}"},
    ),
    "nixl-recomputes": recomputes("nixl", "kv_load_failure_policy"),
    "push-recomputes": recomputes("nixl_push", "NixlPushConnector"),
    "mooncake-recomputes": recomputes("mooncake", "MooncakeConnector"),
    "lmcache-recomputes": recomputes("lmcache", "PYTHONHASHSEED"),
    "wrong-kv": Case(
        {"transfer warn": ("decode", "may be wrong", "dtype")}, decode={"corrupt_transfers": True}
    ),
    "kvcached": Case(
        {
            "prefill fail": ("prefill", "non-contiguous", "KVCACHED_CONTIGUOUS_LAYOUT=false"),
            "logs fail": ("prefill", "non-contiguous", "KVCACHED_CONTIGUOUS_LAYOUT=false"),
        },
        LMCACHE,
        prefill={"kvcached_layout": True},
    ),
    "no-events": Case(
        {"event_socket fail": ("worker", "no usable KV events", "--kv-events-config")},
        worker={"events": "off"},
    ),
    "wrong-event-port": Case(
        {"event_socket fail": ("worker", "no event publisher answers", "events=PORT")},
        worker={"spec": lambda engine: f"{engine.url},events={free_port()}"},
    ),
    "mute-events": Case(
        {"events fail": ("worker", "no events arrived", "events=")}, worker={"mute_events": True}
    ),
    "garbled-events": Case(
        {"events fail": ("worker", "not KV events", "own port")}, worker={"corrupt_batches": 99}
    ),
    "no-replay": Case({"replay warn": ("worker", "no replay", "replay_endpoint")}, worker={"replay": False}),
    "silent-replay": Case(
        {"replay fail": ("worker", "no answer", "replay_endpoint")}, worker={"replay_silent": True}
    ),
    "wrong-block-size": Case(
        {
            "block_size warn": (
                "worker",
                "reports blocks of 64 tokens, but its events have 16",
                "--block-size 16",
            )
        },
        worker={"reported_block_size": 64},
    ),
    "unequal-pages": Case(
        {"block_size fail": ("decode", "32 tokens, but those of", "--page-size")},
        SGLANG,
        decode={"block_size": 32},
    ),
    "other-template": Case(
        {"tokenizer fail": ("worker", "disagrees with the engine on chat", "--tokenizer")},
        worker={"tokenizer_dir": "other"},
    ),
    "wrong-model": Case(
        {"model fail": ("decode", "it serves 'stranger', but the prefill", "--served-model-name")},
        decode={"model": "stranger"},
    ),
    "no-prefix-cache": Case(
        {
            "cache fail": ("worker", "prefix cache is off", "--enable-prefix-caching"),
            "events fail": ("worker", "prefix cache is off", "--enable-prefix-caching"),
        },
        worker={"prefix_caching": False},
    ),
    "no-radix-cache": Case(
        {
            "cache fail": ("worker", "prefix cache is off", "--disable-radix-cache"),
            "event_socket fail": ("worker", "prefix cache is off", "--disable-radix-cache"),
        },
        SGLANG,
        worker={"prefix_caching": False},
    ),
    "unreachable": Case(
        {"reachable fail": ("worker", "connection refused", "Check the URL")},
        worker={"spec": lambda engine: f"127.0.0.1:{free_port()}"},
    ),
    "unhealthy": Case({"reachable fail": ("worker", "answered 503", "starting")}, worker={"unhealthy": True}),
    "asleep": Case(
        {"reachable fail": ("worker", "is asleep", "/wake_up")},
        worker={"spec": lambda engine: engine.sleep() or engine.spec},
    ),
    "follower": Case(
        {"reachable fail": ("worker", "follower node", "nodes=")}, SGLANG, worker={"is_follower": True}
    ),
    "unknown-node": Case(
        {"event_socket fail": ("worker", "runs on node 1", "nodes=")},
        SGLANG,
        worker={"ranks": 2, "nodes": ("127.0.0.2",)},
    ),
    "wrong-key": Case(
        {"reachable fail": ("worker", "answered 401", "--worker-key")}, worker={"api_key": "other"}
    ),
    "wrong-role": Case(
        {"connector fail": ("worker", "runs as 'prefill'", "--prefill")}, SGLANG, worker={"role": "prefill"}
    ),
    "wrong-receiver-port": Case(
        {"connector fail": ("decode", "nothing listens on its LMCache port", "init_port")},
        LMCACHE,
        decode={
            "spec": lambda engine: (
                f"{engine.url},connector=lmcache,init_port={free_port()},alloc_port={free_port()}"
            )
        },
    ),
}


def other_template(folder):
    settings = write_tokenizer(folder) / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("assistant", "robot"))
    return folder


async def start(rig, name, role, given, notify, folder):
    faults = {key: value for key, value in given.items() if key in Faults.__slots__}
    config = {
        "model": name,
        "role": role,
        "lmcache_notify": notify,
        "log_file": folder / f"{name}-{role}.log",
    }
    config |= {key: value for key, value in given.items() if key not in (*faults, "spec")}
    # Without a local tokenizer the engine is asked, which spares us loading one for each model.
    config["tokenizer_dir"] = other_template(folder / "other") if "tokenizer_dir" in given else None
    engine = await rig.engine(**config)
    for key, value in faults.items():
        setattr(engine.faults, key, value)
    return engine, given.get("spec", lambda engine: engine.spec)(engine) + f",name={name}-{role}"


async def test_each_fault_is_named_with_its_fix(rig, tmp_path):
    notify, flags, engines, logs = f"tcp://127.0.0.1:{free_port()}", {}, [], []
    for name, case in CASES.items():
        for role, given in case.roles.items():
            engine, spec = await start(rig, name, role, case.both | given, notify, tmp_path)
            flags.setdefault(role, []).append(spec)
            engines.append(engine)
            if engine.config.log_file.exists():
                logs.append(EngineLog(engine.config.log_file, f"{name}-{role}"))

    report = await run_doctor(options={"logs": logs}, lmcache_notify=notify, lmcache_timeout="3", **flags)

    text = report.as_text(1000)
    for name, case in CASES.items():
        found = faults_of(report, *(f"{name}-{role}" for role in case.roles))
        assert {" ".join(key) for key in found} == case.found.keys(), name
        for key, (role, words, fix) in case.found.items():
            checks = [each for each in report.checks if each.worker == f"{name}-{role}"]
            [check] = [each for each in checks if f"{each.name} {each.status}" == key and each.ran]
            assert (words in check.detail, fix in check.fix) == (True, True), check
            assert check.fix in text
    assert [engine.crash_reason for engine in engines if engine.crash_reason] == []
    assert all(
        check.status == "warn" and "not checked" in check.detail for check in report.checks if not check.ran
    )
