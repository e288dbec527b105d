"""Picks the fields of a request that may affect its prompt: all but those that are known not to."""

import msgspec

from kvrouter.router.engines.prompts.chat import FROM_RESPONSES, Json
from kvrouter.router.protocol.apis import Api, PromptForm
from kvrouter.router.protocol.body import Body
from kvrouter.router.tokenize.counters import TokenizeReason
from kvrouter.router.tokenize.errors import NoTokensError

CHAT_OPTIONS = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "documents", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("reasoning_effort", "reasoning", "thinking", "task"),
)
"""The fields beside `messages` that are known to affect a chat's prompt, for some model on some engine."""

_SAMPLING = """
    allowed_token_ids bad_words best_of custom_logit_processor custom_params ebnf frequency_penalty ignore_eos
    json_schema length_penalty logit_bias logits_processors max_completion_tokens max_output_tokens max_tokens
    max_tool_calls min_p min_tokens n presence_penalty regex repetition_detection repetition_penalty seed stop
    stop_regex stop_sequences stop_token_ids structured_outputs temperature thinking_token_budget top_k top_p
    use_beam_search watermark watermarking
"""
_REPLY = """
    dimensions echo encoding_format include include_reasoning include_stop_str_in_output logprob_token_ids
    logprobs no_stop_trim prompt_logprobs separate_reasoning skip_special_tokens spaces_between_special_tokens
    store stream stream_interval stream_options stream_reasoning top_logprobs
"""
_BOOKKEEPING = """
    background cache_salt extra_key lora_path metadata model priority prompt_cache_key prompt_cache_retention
    request_id rid safety_identifier service_tier session_id session_params user vllm_xargs
"""
# These change an image's tokens, which the router never computes. A truncated prompt is routed by load.
_MEDIA_AND_TRUNCATION = """
    images_config media_io_kwargs mm_payload mm_processor_kwargs prompt_embeds truncate_prompt_tokens
    truncation truncation_side video_config
"""
_IGNORED = frozenset(
    [*f"{_SAMPLING} {_REPLY} {_BOOKKEEPING} {_MEDIA_AND_TRUNCATION}".split(), FROM_RESPONSES]
)
_FLAGS = frozenset({"add_generation_prompt", "continue_final_message", "add_special_tokens"})
_MAX_FIELDS = 256


def prompt_fields(body: Body, api: Api) -> Json:
    """Raises NoTokensError if decoding the fields would block the event loop for too long."""
    names = body.names()
    if len(names) > _MAX_FIELDS:
        raise NoTokensError(TokenizeReason.TOO_LARGE)
    fields: Json = {}
    for name in names:
        if name in _IGNORED or name.startswith("return_"):
            continue
        if (value := body.get(name)) is not None:
            # The engines read "false" and 0 as false.
            fields[name] = msgspec.convert(value, bool, strict=False) if name in _FLAGS else value
        elif body.is_too_complex(name):
            raise NoTokensError(TokenizeReason.TOO_LARGE)
    if api.prompt_form is PromptForm.CHAT:
        fields.pop("prompt", None)  # The chat route ignores it, but /tokenize would prefer it.
        if fields.get("tools") == []:  # Some templates would announce an empty list.
            del fields["tools"]
    return fields
