"""The inference routes that not every engine or model has. An engine's profile says which it offers.

Each path is an API of its own, since the engines' variants of one route answer in different shapes.
"""

from typing import Any

from kvrouter.router.protocol.apis import APIS, MESSAGES, Api, PromptForm


def _front_end(path: str, summary: str, example: dict[str, Any], **others: Any) -> Api:
    return _whole(path, summary, example, PromptForm.UNREAD, runs_model=False, **others)


def _whole(path: str, summary: str, example: dict[str, Any], form: PromptForm, **others: Any) -> Api:
    """One worker serves it. The example's first field is the prompt."""
    return Api(
        name=path.strip("/").replace("/", "_"),
        path=path,
        summary=summary,
        example=example,
        prompt_field=next(iter(example)),
        prompt_form=form,
        can_split=False,
        **{"max_tokens_fields": (), **others},
    )


def _audio(path: str, summary: str) -> Api:
    limit = ("max_completion_tokens",)
    return _whole(path, summary, {"file": ""}, PromptForm.UNREAD, takes_form=True, max_tokens_fields=limit)


_DOCUMENTS = ["Paris is in France.", "Bonn is in Germany."]
_QUERY = "Where is Paris?"

COUNT_TOKENS = _front_end(
    "/v1/messages/count_tokens",
    "Count the tokens of a conversation (Anthropic Messages)",
    {"messages": MESSAGES.example["messages"]},
    errors=MESSAGES.errors,
)
TOKENIZE, V1_TOKENIZE = (
    _front_end(path, "Turn a text or a chat into token ids", {"prompt": "Hello"})
    for path in ("/tokenize", "/v1/tokenize")
)
DETOKENIZE, V1_DETOKENIZE = (
    _front_end(path, "Turn token ids into text", {"tokens": [100, 200]})
    for path in ("/detokenize", "/v1/detokenize")
)
RERANK, V1_RERANK, V2_RERANK = (
    _whole(path, "Rank documents for a query", {"query": _QUERY, "documents": _DOCUMENTS}, PromptForm.UNREAD)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank")
)
SCORE, V1_SCORE = (
    _whole(path, "Score pairs of texts", {"queries": _QUERY, "documents": _DOCUMENTS}, PromptForm.UNREAD)
    for path in ("/score", "/v1/score")
)
CLASSIFY, V1_CLASSIFY = (
    _whole(path, "Classify a text", {"input": "Hello"}, PromptForm.TEXT_OR_CHAT)
    for path in ("/classify", "/v1/classify")
)
POOLING = _whole(
    "/pooling", "Pool a text's hidden states (vLLM)", {"input": "Hello"}, PromptForm.TEXT_OR_CHAT
)
ENCODE = _whole("/encode", "Embed a text (SGLang)", {"text": "Hello"}, PromptForm.TEXT_OR_IDS)
COHERE_EMBED = _whole("/v2/embed", "Embed texts (Cohere Embed)", {"texts": ["Hello"]}, PromptForm.UNREAD)
TRANSCRIPTIONS = _audio("/v1/audio/transcriptions", "Transcribe an audio file (OpenAI Audio)")
TRANSLATIONS = _audio("/v1/audio/translations", "Translate an audio file (OpenAI Audio)")
GENERATE = Api(
    name="generate",
    path="/generate",
    summary="Continue a text or token ids (SGLang)",
    example={"text": "Once upon a time", "sampling_params": {"max_new_tokens": 16}},
    prompt_field="text",
    prompt_form=PromptForm.TEXT_OR_IDS,
    sampling_field="sampling_params",
    max_tokens_fields=("max_new_tokens",),
    seed_field="sampling_seed",
    has_choices=True,
    stateful_fields=("session_params", "background"),
)

ALL_APIS = APIS | {
    api.path: api
    for api in (
        *(COUNT_TOKENS, TOKENIZE, V1_TOKENIZE, DETOKENIZE, V1_DETOKENIZE, GENERATE),
        *(RERANK, V1_RERANK, V2_RERANK, SCORE, V1_SCORE, CLASSIFY, V1_CLASSIFY),
        *(POOLING, ENCODE, COHERE_EMBED, TRANSCRIPTIONS, TRANSLATIONS),
    )
}
