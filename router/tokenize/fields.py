"""Which fields of a request may shape its prompt: all but those that are known not to."""

import msgspec

from kvrouter.router.protocol.body import Body
from kvrouter.router.tokenize.chat import NAME_FIRST, Json
from kvrouter.router.tokenize.errors import NoTokensError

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
# A prompt is read only up to its first medium, and one that would be truncated is routed by load.
_BEYOND_THE_TEXT = """
    images_config media_io_kwargs mm_payload mm_processor_kwargs prompt_embeds truncate_prompt_tokens
    truncation truncation_side video_config
"""
_IGNORED = frozenset([*f"{_SAMPLING} {_REPLY} {_BOOKKEEPING} {_BEYOND_THE_TEXT}".split(), NAME_FIRST])
# /tokenize tells text from chat by these, and each inference route ignores the other's.
_IGNORED_BY_API = {"chat": _IGNORED | {"prompt"}, "completions": _IGNORED | {"messages"}}
_FLAGS = ("add_generation_prompt", "continue_final_message", "add_special_tokens")
_MAX_FIELDS = 256


def prompt_fields(body: Body, api: str) -> Json:
    """Raises NoTokensError if decoding them would hold up other requests."""
    if len(body.names()) > _MAX_FIELDS:
        raise NoTokensError("too_large")
    ignored = _IGNORED_BY_API.get(api, _IGNORED)
    names = [name for name in body.names() if name not in ignored and not name.startswith("return_")]
    if any(map(body.is_too_complex, names)):
        raise NoTokensError("too_large")
    fields = body.only(names)
    if api == "chat" and fields.get("tools") == []:  # Some templates would announce an empty list.
        del fields["tools"]
    for flag in fields.keys() & _FLAGS:  # The engines read "false" and 0 as false.
        fields[flag] = msgspec.convert(fields[flag], bool, strict=False)
    return fields
