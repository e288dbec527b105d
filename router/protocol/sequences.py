"""How many sequences a request asks for, and how long they may get."""

from typing import Any

from kvrouter.router.protocol.apis import Api, PromptForm
from kvrouter.router.protocol.body import Body, as_count

TOKEN_IDS_FIELD = "input_ids"


def sampling_setting(api: Api, body: Body, name: str) -> Any:
    """If a batch has settings for each prompt, this is the first one's."""
    if api.sampling_field is None:
        return body.get(name)
    settings = body.get(api.sampling_field)
    settings = settings[0] if isinstance(settings, list) and settings else settings
    return settings.get(name) if isinstance(settings, dict) else None


def samples_of(api: Api, body: Body, name: str = "n") -> int:
    """How many times each prompt is continued."""
    return (api.has_choices and as_count(sampling_setting(api, body, name))) or 1


def prompts_in(api: Api, body: Body) -> int:
    if api.prompt_form is PromptForm.TEXT:
        prompt = body.get(api.prompt_field)
    elif api.prompt_form is PromptForm.TEXT_OR_IDS:
        prompt = body.get(api.prompt_field) or body.get(TOKEN_IDS_FIELD) or body.get("input_embeds")
    else:
        return 1
    return len(prompt) if _is_batch(prompt) else 1


def _is_batch(prompt: Any) -> bool:
    first = prompt[0] if isinstance(prompt, list) and prompt else None
    # One prompt's embeddings are lists of floats.
    return isinstance(first, str) or (isinstance(first, list) and not (first and isinstance(first[0], float)))


def output_limit(api: Api, body: Body) -> int | None:
    """Of the fields that are set, the API's last wins."""
    if not api.generates_text:
        return 1
    for name in reversed(api.max_tokens_fields):
        if limit := as_count(sampling_setting(api, body, name)):
            return limit
    return None
