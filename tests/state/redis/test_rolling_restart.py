"""Both replicas are replaced as a Deployment does it, while clients stream through the Service."""

import asyncio
import json
import time
from dataclasses import dataclass
from itertools import count

import pytest

from tests.support.rig import http_client, tokens
from tests.support.service import Service
from tests.support.waiting import eventually

FLAGS = ("--probe-interval=1", "--shutdown-grace=600")
DOCUMENT_TOKENS = 1024
QUESTION_TOKENS = 32
# At about 50 ms a token, the longest outlast the default shutdown delay of 2 s.
REPLY_TOKENS = (3, 3, 8, 8, 50, 60, 70, 80)


@dataclass
class Answer:
    began: float
    ended: float
    hit: float


async def ask(client, document, question, length):
    """Fails unless the whole stream arrives, on the first try."""
    prompt = tokens(DOCUMENT_TOKENS, f"document {document}") + tokens(QUESTION_TOKENS, question)
    body = {"prompt": prompt, "max_tokens": length, "stream": True, "stream_options": {"include_usage": True}}
    began = time.monotonic()
    reply = await client.post("/v1/completions", json=body)
    assert (reply.status_code, '"error"' in reply.text) == (200, False), reply.text[-500:]
    *events, usage, end = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
    assert end == "[DONE]"
    assert len("".join(json.loads(each)["choices"][0]["text"] for each in events).split()) == length
    cached = json.loads(usage)["usage"].get("prompt_tokens_details") or {}
    return Answer(began, time.monotonic(), cached.get("cached_tokens", 0) / len(prompt))


async def keep_asking(url, user, answers, stop):
    """Each user keeps a connection open, as client libraries do, and asks again at once."""
    async with http_client(url) as client:
        await ask(client, f"of user {user}", "first", 1)
        for turn in count():
            answers.append(await ask(client, f"of user {user}", turn, REPLY_TOKENS[user]))
            if stop.is_set():
                return


async def ask_on_new_connections(url):
    """The Service still sends some of them to a replica that has just had SIGTERM."""
    async with http_client(url) as client:
        return await asyncio.gather(*(ask(client, f"of user {user}", "new", 1) for user in range(4)))


async def ask_about_the_archive(url, question):
    """Nobody asks about these during the restart, and there is no replay: only Redis has their blocks."""
    async with http_client(url, headers={"connection": "close"}) as client:
        return [await ask(client, document, question, 1) for document in range(18)]


def hit_rate(answers):
    return sum(each.hit for each in answers) / len(answers)


@pytest.mark.timeout(400)
async def test_a_rolling_restart_loses_no_request_and_keeps_the_hit_rate(rig, redis):
    prefill = await rig.engines(3, role="prefill", replay=False)
    engines = [*prefill, *await rig.engines(2, role="decode", replay=False, time_scale=5)]
    workers = [f"--{each.config.role}={each.url}" for each in engines]
    service = await Service.start(rig.stack, lag_s=0.5)

    async def new_replica():
        replica = await rig.router_process(*workers, f"--redis={redis.url}", *FLAGS)
        service.add(replica)
        return replica

    old = await asyncio.gather(new_replica(), new_replica())
    await eventually(lambda: all(each.ranks[0].subscribers == 2 for each in engines))
    await ask_about_the_archive(service.url, "first")
    await old[0].until_mirrors(engines)
    await old[1].until_mirrors(engines)
    archive_before = await ask_about_the_archive(service.url, "second")

    answers, stop, signalled = [], asyncio.Event(), []
    async with asyncio.TaskGroup() as users:
        for user in range(len(REPLY_TOKENS)):
            users.create_task(keep_asking(service.url, user, answers, stop))
        await eventually(lambda: len(answers) >= 12)
        for replica in old:
            await new_replica()
            signalled.append(time.monotonic())
            replica.command.process.terminate()
            answers += await ask_on_new_connections(service.url)
        assert [await replica.command.ended() for replica in old] == [0, 0]
        stop.set()
    archive_after = await ask_about_the_archive(service.url, "third")

    before = [each for each in answers if each.ended < signalled[0]]
    since = [each for each in answers if each.ended >= signalled[0]]
    crossing = [each for each in answers if any(each.began < at < each.ended for at in signalled)]
    print(
        f"{len(answers)} streams, {len(crossing)} of them open at a SIGTERM, none lost. Hit rate: "
        f"{hit_rate(before):.1%} before, {hit_rate(since):.1%} since; "
        f"in the archive {hit_rate(archive_before):.1%} before, {hit_rate(archive_after):.1%} after"
    )
    assert crossing
    assert len(service.connections) == 4
    # At best 97%. A replica that knew nothing of the archive would find a third of it.
    assert min(map(hit_rate, (since, archive_before, archive_after))) > 0.75
