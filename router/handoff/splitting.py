"""Which requests cannot be split between a prefill and a decode worker."""

from typing import NamedTuple

from kvrouter.router.handoff.connector import connector_of
from kvrouter.router.protocol.apis import MESSAGES, RESPONSES, Api
from kvrouter.router.protocol.body import Body, as_count
from kvrouter.router.protocol.sequences import prompts_in, samples_of, sampling_setting
from kvrouter.router.workers.model_pool import ModelPool

_FIELDS_THAT_MAY_PREVENT_SPLIT = ("n", "best_of", "prompt", "prompt_logprobs", "echo", "use_beam_search")
# Each sample takes two connections. This is also the most that OpenAI's API allows.
_MAX_SAMPLES = 128
_MAX_SEQUENCES = 4096


class Obstacle(NamedTuple):
    """What keeps a request from being split, and the field that asks for it. Both go into the 400."""

    what: str
    param: str | None = None


def why_whole(api: Api, body: Body, pool: ModelPool) -> Obstacle | None:
    """Why one worker must serve it all. A hand-off carries one sequence, and not the prompt's logits."""
    if not api.can_split:
        return Obstacle(f"a request to {api.path}")
    if api in (RESPONSES, MESSAGES) and not pool.cached(_all_carry, api):
        return Obstacle(f"{api.path} on these engines")
    if not (api.sampling_field or body.has_any(_FIELDS_THAT_MAY_PREVENT_SPLIT)):
        return None
    if several := _several_outputs(api, body):
        if not pool.cached(_all_hand_off_several):
            return several
        if obstacle := _too_many_outputs(api, body):
            return obstacle
    return _needs_one_engine(api, body)


def _all_carry(pool: ModelPool, api: Api) -> bool:
    return all(connector_of(each).carries(api, each) for each in pool.members if each.can_pair)


def _all_hand_off_several(pool: ModelPool) -> bool:
    return all(connector_of(each).hands_off_several for each in pool.members if each.can_pair)


def has_several_outputs(api: Api, body: Body) -> bool:
    may_have = api.sampling_field or body.has_any(_FIELDS_THAT_MAY_PREVENT_SPLIT)
    return bool(may_have and _several_outputs(api, body))


def _several_outputs(api: Api, body: Body) -> Obstacle | None:
    for name in ("n", "best_of"):
        if samples_of(api, body, name) > 1:
            return Obstacle(f"{name} above 1", name)
    return Obstacle("several prompts", api.prompt_field) if prompts_in(api, body) > 1 else None


def _too_many_outputs(api: Api, body: Body) -> Obstacle | None:
    """For a connector that gives each sequence a hand-off of its own."""
    samples = samples_of(api, body)
    if samples > _MAX_SAMPLES:
        return Obstacle(f"n above {_MAX_SAMPLES}", "n")
    if samples * prompts_in(api, body) > _MAX_SEQUENCES:
        return Obstacle(f"more than {_MAX_SEQUENCES} choices", api.prompt_field)
    if samples_of(api, body, "best_of") > samples:
        return Obstacle("best_of above n", "best_of")
    if body.get("return_routed_experts"):
        return Obstacle("the routed experts of several choices", "return_routed_experts")
    return None


def _needs_one_engine(api: Api, body: Body) -> Obstacle | None:
    if body.get("prompt_logprobs") is not None:
        return Obstacle("log probabilities of the prompt", "prompt_logprobs")
    if body.get("echo") and body.get("logprobs") is not None and body.get("logprobs") is not False:
        return Obstacle("log probabilities of the prompt", "echo")
    if body.get("use_beam_search"):
        return Obstacle("beam search", "use_beam_search")
    if api.sampling_field:
        if body.get("return_logprob") and body.get("logprob_start_len") not in (None, -1):
            return Obstacle("log probabilities of the prompt", "logprob_start_len")
        if (as_count(sampling_setting(api, body, "beam_width")) or 1) > 1:
            return Obstacle("beam search", api.sampling_field)
    return None
