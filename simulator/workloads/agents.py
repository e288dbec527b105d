"""A closed loop: each agent sends a turn, waits for the whole reply, pauses, and sends the next."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from pathlib import Path
from random import Random

from kvrouter.simulator.workloads.chat import ChatWorkload
from kvrouter.simulator.workloads.coding import coding_conversations
from kvrouter.simulator.workloads.parameters import WorkloadError, parameter, unlimited_as_infinity
from kvrouter.simulator.workloads.request import Request, Segment
from kvrouter.simulator.workloads.trace_file import TRACE_HELP, Conversation, read_conversations
from kvrouter.simulator.workloads.workload import Workload, token_count

_HALVES = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}
_USUAL_TURN_S = 25


@dataclass(frozen=True, kw_only=True)
class AgentWorkload(Workload):
    agents: int = parameter(
        32,
        int,
        "Agents at work at once. A list, such as 16,32,48, makes a run of each.",
        least=1,
        most=10_000,
    )
    trace: str = parameter("", str, TRACE_HELP)
    trace_block_size: int = token_count(512, "Tokens that one of hash_ids stands for.")
    conversations: str = parameter("all", str, "Which conversations to play.", choices=tuple(_HALVES))
    max_pause_sec: float = parameter(30.0, float, "The longest pause between two turns.", is_limit=True)
    ramp_sec: float = parameter(300.0, float, "The agents begin one by one over so many seconds.")
    chat_rate: float = parameter(0.0, float, "Chat requests per second, beside the agents.", most=1e6)
    speedup: float | None = parameter(None, float, "Replay so many times faster.", least=1e-6, most=1e6)
    shrink: int = parameter(1, int, "Divide each prompt's and reply's length by this.", least=1, most=1e6)
    recorded: tuple[Conversation, ...] = field(default=(), repr=False, compare=False)
    """Read from `trace` unless given, so that `dataclasses.replace` does not read it again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trace_block_size % self.shrink:
            raise WorkloadError(
                f"shrink ({self.shrink}) must divide trace_block_size ({self.trace_block_size})"
            )
        if self.trace and not self.recorded:
            object.__setattr__(self, "recorded", read_conversations(Path(self.trace), self.trace_block_size))
        if self.recorded and not self.recorded[_HALVES[self.conversations]]:
            raise WorkloadError(f"{self.trace} has one conversation, number 0, so it has no odd ones")

    @property
    def mean_rate(self) -> float:
        """A guess, since it depends on the server."""
        return (self.agents / _USUAL_TURN_S + self.chat_rate) * (self.speedup or 1)

    @property
    def ramp_s(self) -> float:
        """On the run's clock."""
        return self._sped_up(self.ramp_sec)

    def requests(self, seed: int, stage: int = 0) -> Iterator[Request]:
        """The chat beside the agents."""
        if self.chat_rate:
            chat = ChatWorkload(request_rate=max(1e-6, self.chat_rate), arrivals="poisson")
            for each in chat.requests(seed, stage):
                segments = tuple(part._replace(length=self._shrunk(part.length)) for part in each.segments)
                yield Request(self._sped_up(each.arrival_s), self._shrunk(each.output_tokens), segments)

    def loops(self, seed: int, stage: int = 0) -> list[Iterator[Request]]:
        every = self.recorded or coding_conversations(seed, self.trace_block_size)
        owners = Counter(block for turns in every for block in set().union(*(t.hash_ids for t in turns)))
        shared = {block for block, conversations in owners.items() if conversations > 1}
        chosen = every[_HALVES[self.conversations]]

        def loop(agent: int) -> Iterator[Request]:
            random = Random(f"{seed}/{stage}/agent/{agent}")
            # An agent is first met at any turn with equal chance, as in a fleet that has long been running.
            # If all began at a first turn, contexts would be too short for the first hour or more.
            [turns] = random.choices(chosen, list(map(len, chosen)))
            turns, pause_s = turns[random.randrange(len(turns)) :], self.ramp_sec * agent / self.agents
            for playing in count():
                session = f"{seed}-{stage}-{self.agents}-{agent}-{playing}"
                played = self._play(turns, session, f"{seed}/agents", shared)
                yield replace(next(played), arrival_s=self._sped_up(pause_s))
                yield from played
                turns = random.choice(chosen)
                pause_s = self._pause_s(turns[0].think_ms)

        return [loop(agent) for agent in range(self.agents)]

    def _play(self, turns: Conversation, session: str, common: str, shared: set[int]) -> Iterator[Request]:
        """Only blocks that several conversations have are the same in each playing."""
        size = self.trace_block_size // self.shrink

        @cache
        def segment(block: int) -> Segment:
            return Segment(f"{common if block in shared else session}/{block}", size)

        for turn in turns:
            *full, last = map(segment, turn.hash_ids)
            last = last._replace(length=self._shrunk(turn.input_length) - size * len(full))
            pause_s, output_tokens = self._pause_s(turn.think_ms), max(1, self._shrunk(turn.output_length))
            yield Request(self._sped_up(pause_s), output_tokens, (*full, last), session, turn is turns[-1])

    def _pause_s(self, think_ms: float | None) -> float:
        return min((think_ms or 0) / 1000, unlimited_as_infinity(self.max_pause_sec))

    def _sped_up(self, seconds: float) -> float:
        return seconds / (self.speedup or 1)

    def _shrunk(self, tokens: int) -> int:
        return -(-tokens // self.shrink)
