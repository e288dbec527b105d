"""Which requests one worker must serve whole."""

from typing import NamedTuple

from kvrouter.router.engines.facts import release_of
from kvrouter.router.protocol.apis import EMBEDDINGS, MESSAGES, RESPONSES, Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.workers.worker import Worker

_TELLING_FIELDS = ("n", "best_of", "prompt", "prompt_logprobs", "echo", "use_beam_search")
# Earlier releases drop the bootstrap fields on these routes.
_FIRST_SGLANG = {RESPONSES: (0, 5, 23), MESSAGES: (1, 0, 0)}
_FIRST_VLLM_TO_PIN_RESPONSES = (0, 33, 0)


class Obstacle(NamedTuple):
    what: str
    param: str | None = None


def why_whole(api: Api, body: Body, workers: list[Worker]) -> Obstacle | None:
    """A hand-off describes one sample of one prompt, and decode never sees the prompt's logits."""
    if api is EMBEDDINGS:
        return Obstacle("an embedding")
    if api in _FIRST_SGLANG and not all(_carries(api, worker) for worker in workers):
        return Obstacle(f"{api.path} on these engines")
    return _in_body(body) if body.has_any(_TELLING_FIELDS) else None


def has_several_outputs(body: Body) -> bool:
    return body.has_any(_TELLING_FIELDS) and _several_outputs(body) is not None


def _several_outputs(body: Body) -> Obstacle | None:
    for name in ("n", "best_of"):
        if (body.count(name) or 1) > 1:
            return Obstacle(f"{name} above 1", name)
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int):
        return Obstacle("several prompts", "prompt")
    return None


def _in_body(body: Body) -> Obstacle | None:
    if obstacle := _several_outputs(body):
        return obstacle
    if body.get("prompt_logprobs") is not None:
        return Obstacle("log probabilities of the prompt", "prompt_logprobs")
    if body.get("echo") and body.get("logprobs") is not None and body.get("logprobs") is not False:
        return Obstacle("log probabilities of the prompt", "echo")
    if body.get("use_beam_search"):
        return Obstacle("beam search", "use_beam_search")
    return None


def _carries(api: Api, worker: Worker) -> bool:
    if not worker.can_pair:
        return True
    if worker.facts.kind == "sglang":
        return (release_of(worker.facts.version) or _FIRST_SGLANG[api]) >= _FIRST_SGLANG[api]
    if api is RESPONSES and worker.connector == "mooncake" and len(worker.ranks) > 1:
        # Decode must be told prefill's rank beforehand, and would wait for minutes on the wrong one.
        return (release_of(worker.facts.version) or ()) >= _FIRST_VLLM_TO_PIN_RESPONSES
    return True
