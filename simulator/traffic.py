"""Seeded chat traffic: many short conversations that share a few long system prompts."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random


@dataclass(frozen=True, slots=True)
class Conversation:
    system: str
    questions: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class _HelpDesk:
    business: str
    rules: int
    popularity: int
    topics: tuple[str, ...]


_DESKS = (
    _HelpDesk("an online book store", 70, 8, ("order", "refund", "delivery", "account", "gift card")),
    _HelpDesk("a train company", 45, 4, ("ticket", "seat", "travel plan", "lost bag", "season pass")),
    _HelpDesk("a small hotel by the sea", 28, 2, ("room", "bill", "dinner table", "late check out")),
    _HelpDesk("a language school", 16, 1, ("lesson", "course", "test result", "study plan")),
)
_SITUATIONS = (
    "asks about the cost of their {topic}",
    "wants to change their {topic}",
    "reports a problem with their {topic}",
    "cannot find the details of their {topic}",
    "is still waiting to hear about their {topic}",
)
_ACTIONS = (
    "confirm the name on the account before you answer",
    "explain the policy in plain language and offer one next step",
    "keep the reply brief and never mention another customer",
    "offer to pass the question to a person on the support team",
    "list what they can do, starting with the most simple",
)
_QUESTIONS = (
    "Can you help me with my {topic}? The number is {number}.",
    "I asked about my {topic} {days} days ago. What has happened since then?",
    "How much would it cost to change my {topic} within {days} days?",
    "Something seems wrong with {topic} {number}. Could you check it for me?",
    "Please explain the policy for my {topic}, as I will be away for {days} days.",
    "Who should I talk to about {topic} {number} if this does not work?",
)


def conversations(seed: int) -> Iterator[Conversation]:
    """An endless stream. The system prompts are the same for every seed."""
    random = Random(seed)
    systems = {desk: _system_prompt(desk) for desk in _DESKS}
    while True:
        [desk] = random.choices(_DESKS, [desk.popularity for desk in _DESKS])
        forms = random.sample(_QUESTIONS, random.randint(2, 5))
        yield Conversation(systems[desk], tuple(_question(form, desk, random) for form in forms))


def _system_prompt(desk: _HelpDesk) -> str:
    random = Random(desk.business)
    lines = [f"You are the support assistant of {desk.business}. Follow these rules."]
    for number in range(1, desk.rules + 1):
        situation = random.choice(_SITUATIONS).format(topic=random.choice(desk.topics))
        lines.append(f"{number}. When a customer {situation}, {random.choice(_ACTIONS)}.")
    return "\n".join(lines)


def _question(form: str, desk: _HelpDesk, random: Random) -> str:
    return form.format(
        topic=random.choice(desk.topics), number=random.randint(10000, 99999), days=random.randint(2, 30)
    )
