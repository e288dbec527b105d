"""Conversations: each turn's prompt is the last one's, a reply and a new question."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from random import Random

from kvrouter.simulator.workloads.parameters import parameter
from kvrouter.simulator.workloads.request import Request, Segment
from kvrouter.simulator.workloads.workload import token_count
from kvrouter.simulator.workloads.zipf import QuestionWorkload


@dataclass(frozen=True, kw_only=True)
class ChatWorkload(QuestionWorkload):
    """Replies in the history are scripted and turns keep their times, so every server gets the same load."""

    num_system_prompts: int = parameter(4, int, "System prompts to draw from.", least=1, most=1e6)
    system_prompt_size: int = token_count(1024, "Tokens in a system prompt.", least=0)
    turns: int = parameter(5, int, "Requests in a conversation.", least=1, most=1000)
    turn_interval_sec: float = parameter(20.0, float, "Mean seconds between a conversation's turns.")

    def requests(self, seed: int, stage: int = 0) -> Iterator[Request]:
        random = Random(f"{seed}/{stage}/chat")
        upcoming: list[tuple[float, int, Request, Iterator[Request]]] = []
        for number, start_s in enumerate(self.arrival_times(seed, stage, group=self.turns)):
            system_key = f"{seed}/chat/{random.randrange(self.num_system_prompts)}"
            turns = self._conversation(f"{seed}/chat/{stage}/{number}", system_key, start_s)
            heappush(upcoming, (start_s, number, next(turns), turns))
            while upcoming and upcoming[0][0] <= start_s:
                _, earlier, request, turns = heappop(upcoming)
                yield request
                if following := next(turns, None):
                    heappush(upcoming, (following.arrival_s, earlier, following, turns))

    def _conversation(self, key: str, system_key: str, arrival_s: float) -> Iterator[Request]:
        random = Random(key)
        history = [Segment(system_key, self.system_prompt_size, "system")]
        for turn in range(self.turns):
            question_size, output_tokens = self.draw_sizes(random)
            history.append(Segment(f"{key}/{turn}/question", question_size))
            yield Request(arrival_s, output_tokens, tuple(history))
            history.append(Segment(f"{key}/{turn}/reply", output_tokens, "assistant"))
            arrival_s += self.turn_interval_sec * random.uniform(0.5, 1.5)
