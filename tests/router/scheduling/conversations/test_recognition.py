"""Which conversation a prompt continues, and for how long its context is worth keeping."""

import random

import pytest

from kvrouter.router.protocol.body import Body
from kvrouter.router.scheduling.conversations import table as tables
from kvrouter.router.scheduling.conversations.hints import session_of
from kvrouter.router.scheduling.conversations.pauses import Pauses
from kvrouter.router.scheduling.conversations.table import Conversation, ConversationTable
from kvrouter.state.index.keys import Prompt


def text(length, seed):
    return random.Random(seed).randbytes(4 * length)


SYSTEM = text(10_240, "system")
FIRST = SYSTEM + text(30_000, "first")


class Known:
    def __init__(self, block_size=16):
        self.table, self.block_size = ConversationTable(), block_size

    def add(self, tokens, session=0):
        conversation, prompt = Conversation(), Prompt(tokens)
        self.table.remember(conversation, prompt.keys(self.block_size), prompt.length, session)
        return conversation

    def find(self, tokens, session=0, salt=None):
        return self.table.find(Prompt(tokens, salt=salt).keys(self.block_size), session)


@pytest.mark.parametrize("block_size", [1, 16, 512])
def test_a_turn_continues_its_own_conversation_even_if_the_end_was_rewritten(block_size):
    known = Known(block_size)
    first, other = known.add(FIRST), known.add(SYSTEM + text(30_000, "other"))
    assert known.find(FIRST + text(900, "turn")) is first
    assert known.find(FIRST[: -4 * 1000] + text(5000, "rewritten")) is first
    assert known.find(SYSTEM + text(30_000, "other") + text(20, "turn")) is other
    assert known.find(SYSTEM + text(40_000, "a third")) is None
    assert known.find(FIRST + text(900, "turn"), salt="another tenant") is None


def test_a_session_id_allows_a_deeper_rewrite_but_does_not_merge_sub_agents():
    known = Known()
    named = known.add(FIRST, session=7)
    without_reasoning = FIRST[: -4 * 8000] + text(500, "turn")
    assert known.find(without_reasoning, session=7) is named
    assert known.find(without_reasoning) is None
    assert known.find(without_reasoning, session=8) is None
    assert known.find(SYSTEM + text(3000, "sub-agent"), session=7) is None
    assert known.find(FIRST + text(900, "turn"), session=8) is named


def test_the_table_forgets_the_oldest_conversations(monkeypatch):
    monkeypatch.setattr(tables, "MAX_CONVERSATIONS", 3)
    known = Known()
    added = [known.add(text(1000, seed), session=seed + 1) for seed in range(5)]
    assert [known.find(text(1000, seed), session=seed + 1) for seed in range(5)] == [None, None, *added[2:]]


@pytest.mark.parametrize(
    "header",
    [b"x-claude-code-session-id", b"session-id", b"thread-id", b"x-session-id", b"x-smg-routing-key"],
)
def test_a_session_is_named_by_a_header_or_else_by_the_body(header):
    plain, keyed = Body(b"{}"), Body(b'{"prompt_cache_key": "a"}')
    assert session_of([(header, b"a")], plain) == session_of([], keyed) != 0
    assert session_of([(header, b"b")], keyed) == session_of([(header, b"b")], plain) != session_of([], keyed)
    assert session_of([(b"x-other", b"a")], Body(b'{"prompt_cache_key": 5}')) == 0


def learnt(pauses_s, without_sequel=0):
    pauses, conversation = Pauses(), Conversation()
    for pause_s in [*pauses_s, *[None] * without_sequel]:
        pauses.replied(conversation)
        if pause_s is not None:
            pauses.came_back(conversation, pause_s)
    return pauses


@pytest.mark.parametrize("scale", [1, 0.02])
def test_a_context_is_kept_for_a_tool_call_but_not_for_a_coffee_break(scale):
    pauses = learnt([scale * each for each in [2, 9, 30] * 30 + [900] * 10], without_sequel=2)
    assert 30 <= pauses.worth_keeping_s(Conversation(), refill_s=120 * scale) / scale < 36


def test_a_context_is_not_kept_if_few_come_back_or_it_is_cheap_to_compute():
    assert learnt([60] * 30, without_sequel=70).worth_keeping_s(Conversation(), refill_s=120) == 0
    assert learnt([9] * 100).worth_keeping_s(Conversation(), refill_s=5) == 0


def test_later_turns_are_taken_to_be_like_first_ones_until_they_show_otherwise():
    pauses, later = learnt([9] * 100), Conversation(turns=5)
    assert pauses.worth_keeping_s(later, refill_s=120) >= 9
    for _ in range(20):
        pauses.replied(later)
    assert pauses.worth_keeping_s(later, refill_s=120) == 0
