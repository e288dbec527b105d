"""Which requests cannot be resumed, and which only by generating the reply again from its start."""

from kvrouter.router.engines.resume_rules import ResumeRules
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.request_types import types_of
from kvrouter.router.protocol.resume.events import Json
from kvrouter.router.protocol.resume.outcomes import ResumeOutcome

_TOKEN_DATA = frozenset(
    {"logprobs", "top_logprobs", "prompt_logprobs", "echo", "include", "enable_response_messages"}
    | {"return_token_ids", "return_prompt_text", "return_hidden_states", "return_routed_experts"}
    | {"return_input_ids_in_sglext", "return_output_ids_in_sglext", "return_sampling_mask"}
)
_GRAMMARS = (
    *("json_schema", "structural_tag", "stop_regex"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_PENALTIES = ("frequency_penalty", "presence_penalty")
_NO_PENALTY = {"repetition_penalty": 1}
"""Where that is not 0."""
_HIDDEN_PROMPTS = ("suffix", "prompt_embeds", "truncate_prompt_tokens", "session_params")


def why_never(body: Body, is_one_sequence: bool) -> ResumeOutcome | None:
    if not is_one_sequence or body.get("use_beam_search"):
        return ResumeOutcome.SEVERAL_OUTPUTS
    if body.has_any(_TOKEN_DATA) and any(_asks_for(*field) for field in body.only(_TOKEN_DATA).items()):
        return ResumeOutcome.TOKEN_DATA
    return None


def _asks_for(name: str, value: object) -> bool:
    if name == "include":
        return "logprobs" in str(value)
    # Here 0 asks for the chosen token's log probability alone.
    return value is not False if name in ("logprobs", "prompt_logprobs") else bool(value)


def why_only_from_start(body: Body, defaults: Json, rules: ResumeRules) -> ResumeOutcome | None:
    """An engine that was given the partial reply as a prompt would lack state that it had built up."""
    types, choice = types_of(body), body.get("tool_choice")
    forces_call = (choice.get("type") if isinstance(choice, dict) else choice) not in (None, "auto", "none")
    if forces_call or "structured_output" in types or any(map(body.get, _GRAMMARS)):
        return ResumeOutcome.GRAMMAR
    names = (*_PENALTIES, *rules.penalties)
    sampling = defaults | body.only(names)
    if any(sampling.get(name) and sampling[name] != _NO_PENALTY.get(name) for name in names):
        return ResumeOutcome.PENALTIES
    if body.get("include_reasoning") is False or body.get("chat_template"):
        return ResumeOutcome.PARSER_STATE
    if types & {"image", "video"} or any(map(body.get, _HIDDEN_PROMPTS)) or body.get("truncation") == "auto":
        return ResumeOutcome.TOKENS_UNKNOWN
    return None


def is_greedy(body: Body) -> bool:
    return bool(body.get("temperature") == 0 or body.get("top_k") == 1)
