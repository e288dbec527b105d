"""What counts as proof that KV moved, on a decode worker that others are using too."""

import asyncio
import gzip
import json
import os
from pathlib import Path

import pytest

from kvrouter.events.dialect import EventDialect
from kvrouter.router.config.worker_spec import Role, parse_spec
from kvrouter.router.doctor import kv_checks
from kvrouter.router.doctor.attempt import Attempt, SentLeg
from kvrouter.router.doctor.counters import Counters
from kvrouter.router.doctor.logs import EngineLog, explained
from kvrouter.router.doctor.pair_runs import PairRun
from kvrouter.router.doctor.pairs import RankPair
from kvrouter.router.doctor.samples import filler
from kvrouter.router.workers.worker import Rank, Worker
from kvrouter.simulator.tokenizer import encode
from kvrouter.state.index.keys import Prompt
from kvrouter.state.rank import RankState

PROMPT = 546
BY_SOURCE = "vllm:prompt_tokens_by_source_total"
DECODER_LINE = "Reqid: cmpl-doctor-1-0, Total tokens 546, LMCache hit tokens: {}, need to load: 512\n"


def rank(role, connector):
    spec = parse_spec({"url": f"{role}:1", "name": role, "connector": connector}, Role(role), None)
    return Rank(Worker(spec), 0, RankState(EventDialect(), 16))


def counters(fetched, computed):
    sources = {"external_kv_transfer": fetched, "local_compute": computed}
    lines = [f'{BY_SOURCE}{{engine="0",source="{name}"}} {1000 + value}' for name, value in sources.items()]
    return Counters("\n".join([*lines, f'{BY_SOURCE}{{engine="1",source="local_compute"}} {7 * fetched}']))


def verdict(connector, cached=None, gained=None, logs=()):
    prefill, decode = rank("prefill", connector), rank("decode", connector)
    usage = {"prompt_tokens": PROMPT, "prompt_tokens_details": {"cached_tokens": cached}}
    body = b'{"remote_prefill_cached_tokens":0}' if connector == "nixl" else b"{}"
    leg = SentLeg(decode, body, False, status=200, reply=json.dumps({"usage": usage}).encode())
    cold = Attempt(Prompt(b""), "doctor-1", [leg], is_served=True, length=PROMPT)
    run = PairRun(
        RankPair("m", prefill, decode), cold, decode_counters=gained and (counters(0, 0), counters(*gained))
    )
    *_, check = kv_checks.transfer(run, list(logs), None)
    return check.status if check.ran else "unknown"


@pytest.mark.parametrize(
    ("gained", "expected"),
    [
        ((545, 1), "pass"),
        ((9000, 12), "pass"),
        ((0, 546), "fail"),
        ((100, 9000), "fail"),
        ((9000, 546), "unknown"),
        (None, "unknown"),
    ],
)
def test_counters_prove_only_what_other_traffic_cannot_explain(gained, expected):
    assert verdict("nixl", cached=PROMPT, gained=gained) == expected


def test_lmcache_moves_whole_chunks():
    assert [verdict("lmcache", cached) for cached in (512, 256, 0)] == ["pass", "fail", "fail"]


def test_the_decoders_log_stands_in_for_its_reply(tmp_path):
    def by_log(worker, text):
        return verdict("lmcache", logs=[EngineLog(tmp_path, worker, newer=text)])

    assert by_log("decode", DECODER_LINE.format(512)) == "pass"
    assert by_log("", DECODER_LINE.format(0) + DECODER_LINE.format(512)) == "pass"
    assert by_log("decode", DECODER_LINE.format(0)) == "fail"
    assert by_log("", DECODER_LINE.format(0)) == "unknown"
    assert by_log("decode", DECODER_LINE.format(512).replace("doctor-1", "other")) == "unknown"


async def test_a_log_is_split_where_the_run_began(tmp_path):
    path = tmp_path / "engine.log"
    path.write_bytes(b"x" * 5 * 2**20 + b"\n\xff PrometheusLogger instance already created\n")
    log = EngineLog(path)
    await log.mark_start()
    await log.read()
    [check] = explained([], [log])
    assert (check.status, "harmless" in check.detail, len(log.text) < 100) == ("pass", True, True)

    with path.open("a") as file:
        file.write("NIXL compatibility hash mismatch\n")
    await log.read()
    assert [check.status for check in explained([], [log])] == ["fail"]

    path.unlink()
    await log.read()
    assert [check.ran for check in explained([], [log])] == [False, True]


@pytest.mark.parametrize(
    ("content", "why"),
    [(b"", "empty"), (gzip.compress(b"CUDA out of memory\n", mtime=0), "not plain text")],
    ids=["empty", "compressed"],
)
async def test_a_log_without_text_does_not_pass(tmp_path, content, why):
    log = EngineLog(tmp_path / "engine.log")
    log.path.write_bytes(content)
    await log.read()
    [check] = explained([], [log])
    assert (check.ran, why in check.detail, log.text) == (False, True, "")


async def test_a_log_may_be_a_pipe():
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb") as pipe:  # noqa: ASYNC230
        log = EngineLog(Path(f"/dev/fd/{reading}"))
        finished = asyncio.create_task(log.read())
        await asyncio.to_thread(pipe.write, b"filler\n" * 2**20 + b"Page size mismatch\n")
        pipe.close()
        await finished
    assert [check.status for check in explained([], [log])] == ["warn"]
    assert len(log.text) <= 4 * 2**20


def test_no_draw_of_words_is_long_enough_to_overrun_a_context():
    texts = {" ".join(["a", *filler(960)]) for _ in range(20)}
    lengths = [len(encode(text)) for text in texts]
    assert (len(texts), max(lengths) - min(lengths) <= 4) == (20, True)
