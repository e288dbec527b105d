"""Carries questions between replicas. A question is a hint on the bus, and an answer is a short-lived key.

Answers stay off the bus because they can be large, and every replica reads all of it.
"""

import asyncio
import logging
import secrets
from collections.abc import Collection

import msgspec

from kvrouter.events.time_slicer import end_tasks
from kvrouter.state.questions import Answer, Answerer, Answers, Questions, replica_of
from kvrouter.state.reasons import StoreProblem
from kvrouter.state.redis.context import HintKind, StoreContext
from kvrouter.state.redis.link import StoreError
from kvrouter.state.redis.records import RecordError, decode_record, encode_record

log = logging.getLogger(__name__)

_ANSWER_KEPT_MS = 10_000
_MAX_AT_ONCE = 64
"""Of our own questions, and of those that we are answering."""
# A full Redis lets a script write on if its first write takes no memory.
_PUT = "redis.call('DEL', KEYS[1]) redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])"


class RedisQuestions(Questions):
    timeout_s = 2.0

    def __init__(self, context: StoreContext, peers: Collection[str]) -> None:
        """`peers` is a live view of the other replicas' names."""
        super().__init__()
        self._context = context
        self._peers = peers
        self._replica = replica_of(context.replica)
        self._answered_by: dict[str, asyncio.Queue[str]] = {}
        """By the id of each open question of ours."""
        self._answering: set[asyncio.Task[None]] = set()

    async def ask(self, topic: str, argument: str, shape: type[Answer]) -> Answers[Answer]:
        return await self._ask(set(self._peers), topic, argument, shape)

    async def ask_processes(self, topic: str, argument: str, shape: type[Answer]) -> Answers[Answer]:
        if self._replica == self._context.replica:
            return Answers()
        awaited = {name for name in self._peers if replica_of(name) == self._replica}
        return await self._ask(awaited, f"{topic}@{self._replica}", argument, shape)

    async def _ask(
        self, awaited: set[str], topic: str, argument: str, shape: type[Answer]
    ) -> Answers[Answer]:
        if error := self._context.link.error_at(self._context.bus_key):
            return Answers(problem=f"Redis is down ({error})")
        if not awaited:
            return Answers()
        if len(self._answered_by) >= _MAX_AT_ONCE:
            return Answers(problem=f"this replica already has {_MAX_AT_ONCE} questions open")
        answers, question, decoder = Answers[Answer](), secrets.token_hex(8), msgspec.msgpack.Decoder(shape)
        answered_by = self._answered_by[question] = asyncio.Queue()
        self._context.hint((HintKind.QUESTION, None, f"{question} {topic} {argument}"))
        try:
            async with asyncio.timeout(self.timeout_s):
                while missing := awaited - answers.by_replica.keys():
                    if (replica := await answered_by.get()) in missing:
                        await self._collect(question, replica, decoder, answers)
        except TimeoutError:
            self._context.report(StoreProblem.UNANSWERED)
            answers.problem = (
                f"no answer came within {self.timeout_s:g} s from {', '.join(sorted(missing))}, "
                "which may be stopped or of an older release"
            )
        finally:
            del self._answered_by[question]
        return answers

    def take_question(self, detail: str) -> None:
        question, _, rest = detail.partition(" ")
        topic, _, argument = rest.partition(" ")
        answerer = self.answerers.get(topic.removesuffix(f"@{self._replica}"))
        if answerer and len(self._answering) < _MAX_AT_ONCE:
            task = asyncio.create_task(self._answer(question, answerer, argument))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    def take_answer(self, detail: str) -> None:
        question, _, replica = detail.partition(" ")
        if answered_by := self._answered_by.get(question):
            answered_by.put_nowait(replica)

    async def close(self) -> None:
        await end_tasks(*self._answering)

    async def _answer(self, question: str, answerer: Answerer, argument: str) -> None:
        context = self._context
        try:
            record = encode_record(await answerer(argument), "answer")
            await context.link.call(
                "EVAL", _PUT, 1, self._key(question, context.replica), record, _ANSWER_KEPT_MS
            )
            context.hint((HintKind.ANSWER, None, f"{question} {context.replica}"))
        except StoreError as error:
            context.failed(error)
        except Exception:
            log.exception("answering another replica failed")
            context.report(StoreProblem.INTERNAL_ERROR)

    async def _collect(
        self, question: str, replica: str, decoder: msgspec.msgpack.Decoder[Answer], answers: Answers[Answer]
    ) -> None:
        try:
            record = await self._context.link.call("GETDEL", self._key(question, replica))
            answers.by_replica[replica] = decode_record(record or b"", "answer", decoder)
        except StoreError as error:
            self._context.failed(error)
        except RecordError as error:
            self._context.report(error.problem)

    def _key(self, question: str, replica: str) -> str:
        """The hash tag puts it on the bus's node of a cluster, so that questions depend on no other."""
        return f"{self._context.prefix}answer:{{{self._context.bus_key}}}:{question}:{replica}"
