"""A config file that changes under a running router."""

import asyncio
import signal
from itertools import count, cycle

import pytest

from kvrouter.router.config.load import load_settings, reload_settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.discovery import reloader
from tests.support.pods import replace_file
from tests.support.process import Command
from tests.support.rig import prefill_of, tokens
from tests.support.stub import reply
from tests.support.waiting import eventually

PROMPT = tokens(64, seed=1)


def listing(**workers):
    return "worker:\n" + "".join(f"  - {each.url},name={name}\n" for name, each in workers.items())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kvrouter.yaml"


async def test_a_config_map_changes_only_the_workers_that_differ(rig, path):
    versions = count()

    def mount(text):
        """As the kubelet does it: the file is a link through `..data`, and that link is swapped."""
        folder = path.with_name(f"..{next(versions)}")
        folder.mkdir()
        (folder / path.name).write_text(text)
        path.with_name("..new").symlink_to(folder.name)
        path.with_name("..new").replace(path.with_name("..data"))

    kept, dropped, added, flagged = await rig.engines(4)
    mount(listing(kept=kept))
    path.symlink_to(f"..data/{path.name}")
    gateway = await rig.router(config=str(path), decode=[f"{flagged.url},name=flagged"])
    await gateway.admin.post("/admin/workers/flagged/drain")
    await gateway.complete(PROMPT)
    await gateway.admin.post("/admin/workers/kept/drain")
    mount(listing(dropped=dropped, kept=kept))
    await gateway.until_states({"kept": "draining", "dropped": "ready", "flagged": "draining"})

    mount(f"policy: round_robin\nport: 1\ndecode: {dropped.url}\n" + listing(added=added, kept=kept))
    await gateway.until_states({"kept": "draining", "added": "ready", "flagged": "draining"})
    worker = await gateway.worker("kept")
    assert (worker["ranks"][0]["routed_requests"], worker["defined_in"]) == (1, f"{path}, line 6")
    # The port is a flag's, so the file's has no bearing.
    assert (await gateway.discovery())["needs_restart"] == ["policy"]
    assert await gateway.metric("config_needs_restart") == 1

    mount(listing(kept=added))
    await gateway.until("url", [flagged.url, added.url])
    mount("workers: []\n")
    await gateway.until("id", ["flagged"])
    assert (await gateway.discovery())["needs_restart"] == []


async def test_a_key_file_may_come_after_the_config_that_names_it(rig, path):
    path.write_text("tenants: []\n")
    gateway = await rig.router(await rig.engine(), config=str(path))
    replace_file(path, "tenants: [{name: chat, keys: [{file: chat.key}]}]\n")
    await gateway.until_source("failing", "cannot read")
    replace_file(path.with_name("chat.key"), "hunter2\n")
    assert (await gateway.until_source("ok"))["errors"] == {"unreadable": 1}
    await gateway.complete(PROMPT, headers={"authorization": "Bearer hunter2"})


async def test_the_old_workers_serve_until_the_new_ones_can(rig, path, monkeypatch):
    monkeypatch.setattr("kvrouter.router.discovery.reconciler._FIRST_PROBE_TIMEOUT_S", 600)
    may_answer = asyncio.Event()

    async def slow_health(call):
        await may_answer.wait()
        return reply("")

    path.write_text(listing(old=await rig.engine()))
    gateway = await rig.router(config=str(path))
    replace_file(path, listing(new=await rig.stub(routes={"/health": slow_health})))
    await gateway.until_states({"old": "ready", "new": "down"})
    assert prefill_of(await gateway.complete(PROMPT)) == "old"
    may_answer.set()
    await gateway.until_states({"new": "ready"})


async def test_a_bad_file_is_reported_and_changes_nothing(rig, path):
    engine, other = await rig.engine(), await rig.stub()
    good = "ttft_target: 3\n" + listing(only=engine)
    path.write_text(good)
    gateway = await rig.router(config=str(path))
    for text, words in [
        ("", f"incomplete: {path} is empty"),
        (good[:-3], "stops in the middle of a line"),
        ("ttft_target: 3\n", "no longer lists workers"),
        (listing(other=other) + "decode:\n", "ends with a key"),
        (listing(other=other) + "polcy: x\n", f"invalid: {path}, line 3: unknown key 'polcy'"),
        (listing(a=other, b=other), "is already used by"),
        (None, "unreadable: cannot read"),
    ]:
        path.unlink() if text is None else replace_file(path, text)
        await gateway.until_source("failing", words)
        assert prefill_of(await gateway.complete(PROMPT)) == "only"
        assert await gateway.each("id") == ["only"]
    assert await gateway.metric("discovery_up", source="config") == 0

    replace_file(path, good)
    assert (await gateway.until_source("ok"))["errors"] == {"incomplete": 4, "invalid": 2, "unreadable": 1}
    assert (await gateway.rank())["routed_requests"] == 7


def test_a_file_that_is_cut_at_any_byte_is_taken_only_if_it_ends_with_a_whole_worker(path):
    whole = b"port: 9000\nprefill:\n  - gpu1:8000\ndecode:\n  - gpu2:8000\n  - gpu3:8000,name=d3\n"
    path.write_bytes(whole)
    old = load_settings({"config": str(path)}, {})
    taken = set()
    for end in range(len(whole)):
        try:
            new = reload_settings(old.origin, whole[:end])
        except ConfigError:
            continue
        if not reloader.sign_of_truncation(old.origin, new.origin):
            taken.add(new.workers)
    assert taken == {old.workers[:1], old.workers[:2], old.workers}


async def test_a_file_is_not_taken_while_it_keeps_changing(rig, path, monkeypatch):
    first, second = await rig.stub(), await rig.stub()
    path.write_text(listing(first=first))
    drafts, looks = cycle([listing(a=second), listing(b=second)]), []

    def read_while_it_is_written(path):
        looks.append(next(drafts) if len(looks) < 6 else listing(second=second))
        return looks[-1].encode()

    monkeypatch.setattr(reloader, "read_file", read_while_it_is_written)
    gateway = await rig.router(config=str(path))
    await gateway.until_states({"second": "ready"})
    await eventually(lambda: len(looks) > 10)
    assert (await gateway.until_source("ok"))["reads"] == 2


async def test_sighup_reloads_and_check_prints_no_key_of_the_file(rig, path):
    path.write_text("api_key: hunter2\n" + listing(only=await rig.stub()))
    check = await Command.start(
        rig.stack, "serve", "--check", "--config", str(path), "--admin-key", "hunter3"
    )
    gateway = await rig.router_process("--config", str(path))
    # The file is as it was, so nothing but the signal can cause a reload.
    gateway.command.process.send_signal(signal.SIGHUP)
    await gateway.command.line_with("reloaded the config file")
    assert await gateway.metric("discovery_reads_total", source="config") == 2
    assert (await check.ended(), '"only"' in check.output, "hunter" in check.output) == (0, True, False)
