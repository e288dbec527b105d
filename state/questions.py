"""Lets one replica ask the others about what only they know, such as their own requests."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Answer = TypeVar("Answer")
Answerer = Callable[[str], Awaitable[object]]
"""Takes the question's argument, and gives anything that msgspec can encode."""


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
