"""Lets one replica ask the others about what only they know, such as their own requests."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Answer = TypeVar("Answer")
Answerer = Callable[[str], Awaitable[object]]
"""Takes the question's argument, and gives anything that msgspec can encode."""


def process_name(replica: str, number: int) -> str:
    """On the bus, each process of a replica takes part as if it were one."""
    return f"{replica}/{number}"


def replica_of(name: str) -> str:
    return name.partition("/")[0]


@dataclass
class Answers(Generic[Answer]):
    by_replica: dict[str, Answer] = field(default_factory=dict)
    """The other replicas' answers. The one that asks must add its own."""
    problem: str | None = None
    """Why some replica's answer is missing, as a clause for an operator."""


class Questions:
    """This one is for a router without Redis, which has nobody to ask."""

    def __init__(self) -> None:
        self.answerers: dict[str, Answerer] = {}
        """By topic, which is one word. Topics and their answers are part of the Redis format."""

    async def ask(self, topic: str, argument: str, shape: type[Answer]) -> Answers[Answer]:
        """Waits until every live replica has answered, or briefly if one does not. For admin routes only."""
        return Answers()

    async def ask_processes(self, topic: str, argument: str, shape: type[Answer]) -> Answers[Answer]:
        """The same, but of this replica's other processes only. Those are all of one release."""
        return Answers()
