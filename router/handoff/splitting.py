"""Which requests cannot be split between a prefill and a decode worker."""

from typing import NamedTuple

from kvrouter.router.handoff.connector import connector_of
from kvrouter.router.protocol.apis import MESSAGES, RESPONSES, Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.workers.worker import Worker

_FIELDS_THAT_MAY_PREVENT_SPLIT = ("n", "best_of", "prompt", "prompt_logprobs", "echo", "use_beam_search")


class Obstacle(NamedTuple):
    """What keeps a request from being split, and the field that asks for it. Both go into the 400."""

    what: str
    param: str | None = None


def why_whole(api: Api, body: Body, workers: list[Worker]) -> Obstacle | None:
    """Why one worker must serve it all. A hand-off carries one sequence, and not the prompt's logits."""
    if not api.can_split:
        return Obstacle(f"a request to {api.path}")
    if api in (RESPONSES, MESSAGES) and not all(
        connector_of(each).carries(api, each) for each in workers if each.can_pair
    ):
        return Obstacle(f"{api.path} on these engines")
    return _in_body(body) if body.has_any(_FIELDS_THAT_MAY_PREVENT_SPLIT) else None


def has_several_outputs(body: Body) -> bool:
    return body.has_any(_FIELDS_THAT_MAY_PREVENT_SPLIT) and _several_outputs(body) is not None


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
