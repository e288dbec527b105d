"""Retrieval: one system prompt, then a few distinct documents in sorted order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from kvrouter.simulator.workloads.parameters import parameter
from kvrouter.simulator.workloads.request import Request, Segment
from kvrouter.simulator.workloads.workload import GeneratedWorkload, token_count


@dataclass(frozen=True, kw_only=True)
class RAGWorkload(GeneratedWorkload):
    num_documents: int = parameter(10, int, "Documents to draw from.", least=1)
    document_size: int = token_count(16384, "Tokens in a document.")
    system_prompt_size: int = token_count(1024, "Tokens in a system prompt.", least=0)
    docs_per_request: int = parameter(4, int, "Documents in a request.", least=1, most=10_000)
    output_tokens: int = token_count(128, "Tokens in a reply.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_most("docs_per_request", "num_documents")

    @property
    def distinct_prompts(self) -> int:
        return math.comb(self.num_documents, self.docs_per_request)

    def requests(self, seed: int, stage: int = 0) -> Iterator[Request]:
        random = Random(f"{seed}/{stage}/rag")
        system = Segment(f"{seed}/rag/system", self.system_prompt_size, "system")
        for arrival_s in self.arrival_times(seed, stage):
            chosen = sorted(random.sample(range(self.num_documents), self.docs_per_request))
            documents = (Segment(f"{seed}/rag/{number}", self.document_size) for number in chosen)
            yield Request(arrival_s, self.output_tokens, (system, *documents))
