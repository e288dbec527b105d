"""The access log, and the writer that keeps stderr from blocking the router."""

import asyncio
import fcntl
import json
import os
import sys

import pytest

from kvrouter.router.stats.log_writer import MAX_ROUTINE_LINES, LogWriter
from tests.support.process import KVROUTER
from tests.support.rig import free_port
from tests.support.waiting import eventually


async def test_every_request_has_one_line_even_if_stderr_is_not_read_for_a_while(rig):
    prefill, decode = await rig.pair()
    port, (reading, writing) = free_port(), os.pipe()
    if sys.platform == "linux":
        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    flags = f"--port {port} --shutdown-delay 0 --bypass never --api-key secret-key".split()
    workers = "--prefill", f"{prefill.spec},name=p", "--decode", f"{decode.spec},name=d"
    process = await asyncio.create_subprocess_exec(KVROUTER, "serve", *flags, *workers, stderr=writing)
    os.close(writing)
    try:
        gateway, key = await rig.gateway(f"http://127.0.0.1:{port}"), {"authorization": "Bearer secret-key"}
        await gateway.ready()
        for number in range(20):  # Their lines are twice what the pipe holds.
            headers = key | {"x-request-id": f'"{number}\\'}
            await gateway.complete("a secret prompt", headers=headers, stream=True, max_tokens=3)
        await gateway.post(prompt="x", headers=key, model='x"\n{')
        await gateway.post(prompt="x", headers={"authorization": "Bearer secret-typo"})
    finally:
        process.terminate()
        with os.fdopen(reading) as pipe:
            text = await asyncio.to_thread(pipe.read)
        await process.wait()

    *served, mistyped, refused = [
        line for line in map(json.loads, text.splitlines()) if line["message"] == "request"
    ]
    assert [line["request_id"] for line in served] == [f'"{number}\\' for number in range(20)]
    expected = {"tenant": "default", "model": "sim", "prefill": "p", "decode": "d", "attempts": 1}
    assert served[0].items() >= (expected | {"status": 200, "outcome": "ok", "completion_tokens": 3}).items()
    assert 0 < served[0]["prefill_ms"] <= served[0]["first_token_ms"] <= served[0]["total_ms"]
    assert (mistyped["model"], mistyped["outcome"], mistyped["prefill"]) == ('x"\n{', "model_not_found", None)
    assert (refused["tenant"], refused["status"]) == (None, 401)
    assert "secret" not in text


@pytest.mark.parametrize("is_on", [True, False])
async def test_a_setting_turns_it_off(rig, caplog, monkeypatch, is_on):
    lines = []
    caplog.set_level("INFO", "kvrouter")
    monkeypatch.setattr(LogWriter, "write", lambda self, line, is_routine: lines.append(line))
    gateway = await rig.router(ready=False, access_log=str(is_on))
    await gateway.post(prompt="x")
    assert len(lines) == is_on


@pytest.mark.parametrize("is_blocking", [True, False])
async def test_a_full_queue_drops_routine_lines_first_and_counts_them(is_blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, is_blocking)
    writer = LogWriter(writing)
    writer.write(b"x" * 2**20)
    await asyncio.to_thread(os.read, reading, 1)  # The writer's thread is now stuck in that line.
    for _ in range(MAX_ROUTINE_LINES + 7):
        writer.write(b"routine", is_routine=True)
    writer.write(b"warning")
    assert writer.dropped == {"queue_full": 7, "write_failed": 0}
    with os.fdopen(reading, "rb") as pipe:
        lines = await asyncio.to_thread(lambda: [pipe.readline() for _ in range(MAX_ROUTINE_LINES + 2)])
    assert lines[1:] == [b"routine\n"] * MAX_ROUTINE_LINES + [b"warning\n"]

    writer.write(b"for a reader that has gone")
    await eventually(lambda: writer.dropped["write_failed"] == 1)
    writer.close()
    os.close(writing)
