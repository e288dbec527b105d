"""One replica asks the others a question."""

import asyncio

from tests.support.rig import until_acquainted
from tests.support.waiting import eventually


async def replicas(rig, redis, count):
    gateways = [await rig.router(redis=redis.url, ready=False) for _ in range(count)]
    await until_acquainted(*gateways)
    stores = {gateway.router.store.status().replica: gateway.router.store for gateway in gateways}
    for name, store in stores.items():

        async def echo(argument, name=name):
            return [name, argument]

        store.questions.answerers["echo"] = echo
        store.questions.timeout_s = 60
    return gateways[0], {name: store.questions for name, store in stores.items()}


async def test_each_question_gets_its_own_answer_from_every_other_replica_even_if_redis_is_full(rig, redis):
    _, questions = await replicas(rig, redis, 3)
    asker, *others = questions
    for memory in (0, 1):
        await redis.call("CONFIG", "SET", "maxmemory", memory)
        arguments = ["", "two words/é", "two words/é"]
        results = await asyncio.gather(*(questions[asker].ask("echo", each, list[str]) for each in arguments))
        for argument, answers in zip(arguments, results, strict=True):
            assert (answers.by_replica, answers.problem) == (
                {name: [name, argument] for name in others},
                None,
            )
        assert await redis.keys("*answer*") == []


async def test_a_missing_answer_is_named_with_its_cause(rig, redis):
    gateway, questions = await replicas(rig, redis, 2)
    asker, other = questions
    questions[asker].timeout_s = 0.05
    for topic, shape in (("of_a_later_release", int), ("echo", int)):
        answers = await questions[asker].ask(topic, "", shape)
        assert not answers.by_replica
        assert f"no answer came within 0.05 s from {other}" in answers.problem
    assert await gateway.metric("store_problems_total", reason="unanswered") == 2

    await redis.kill()

    async def blames_redis():
        return ((await questions[asker].ask("echo", "", list[str])).problem or "").startswith("Redis is down")

    await eventually(blames_redis)


async def test_a_replica_that_is_alone_waits_for_nobody(rig, redis):
    for flags in ({}, {"redis": redis.url}):
        answers = await (await rig.router(ready=False, **flags)).router.store.questions.ask("echo", "", int)
        assert (answers.by_replica, answers.problem) == ({}, None)
