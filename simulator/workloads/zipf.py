"""Many system prompts, a few of them popular, each followed by a question that never recurs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from random import Random

from kvrouter.simulator.workloads.parameters import parameter
from kvrouter.simulator.workloads.request import Request, Segment
from kvrouter.simulator.workloads.workload import GeneratedWorkload, token_count


@dataclass(frozen=True, kw_only=True)
class QuestionWorkload(GeneratedWorkload):
    min_question_size: int = token_count(128, "Tokens in the shortest question.")
    max_question_size: int = token_count(1536, "Tokens in the longest question.")
    min_output_tokens: int = token_count(64, "Tokens in the shortest reply.")
    max_output_tokens: int = token_count(448, "Tokens in the longest reply.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_most("min_question_size", "max_question_size")
        self.require_at_most("min_output_tokens", "max_output_tokens")

    def draw_sizes(self, random: Random) -> tuple[int, int]:
        """The tokens of a question and of its reply."""
        return (
            random.randint(self.min_question_size, self.max_question_size),
            random.randint(self.min_output_tokens, self.max_output_tokens),
        )


@dataclass(frozen=True, kw_only=True)
class ZipfWorkload(QuestionWorkload):
    num_system_prompts: int = parameter(1000, int, "System prompts to draw from.", least=1, most=1e6)
    system_prompt_size: int = token_count(8192, "Tokens in a system prompt.", least=0)
    exponent: float = parameter(1.0, float, "The nth system prompt has weight 1 / n^exponent.", most=20)

    def requests(self, seed: int, stage: int = 0) -> Iterator[Request]:
        random = Random(f"{seed}/{stage}/zipf")
        places = range(1, self.num_system_prompts + 1)
        weights = list(accumulate(place**-self.exponent for place in places))
        for number, arrival_s in enumerate(self.arrival_times(seed, stage)):
            [place] = random.choices(places, cum_weights=weights)
            question_size, output_tokens = self.draw_sizes(random)
            system = Segment(f"{seed}/zipf/{place}", self.system_prompt_size, "system")
            question = Segment(f"{seed}/zipf/{stage}/{number}", question_size)
            yield Request(arrival_s, output_tokens, (system, question))
