"""A model's tokenizer and chat template, run in this process."""

import json
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer

from kvrouter.events.types import TOKEN_BYTES, pack_tokens
from kvrouter.router.engines.prompts.chat import Json
from kvrouter.router.engines.prompts.rules import PromptRules
from kvrouter.router.engines.prompts.template import ChatTemplate
from kvrouter.router.tokenize import kimi
from kvrouter.router.tokenize.turn_cache import TurnCache, turn_marker

_VOCABULARIES = ("tokenizer.json", kimi.VOCABULARY_FILE)
THINK_START, THINK_END = "<think>", "</think>"


def unpack_tokens(tokens: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(tokens) // TOKEN_BYTES}I", tokens)


def load_tokenizers(source: str, may_download: bool) -> list["LocalTokenizer"]:
    """Loads from a folder, a tokenizer.json or a hub name. This blocks.

    It returns several variants where releases of Transformers build different tokenizers from the files.
    """
    files = _TokenizerFiles(source, may_download)
    definition = files.read("tokenizer.json")
    config = json.loads(files.read("tokenizer_config.json") or "{}")
    is_kimi = config.get("tokenizer_class") == kimi.TOKENIZER_CLASS
    if definition is None and is_kimi and (vocabulary := files.read(kimi.VOCABULARY_FILE)):
        definition = kimi.tokenizer_json(vocabulary, config)
    if definition is None:
        raise FileNotFoundError("found no tokenizer.json")
    special_tokens = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    templates = {
        name: ChatTemplate(text, special_tokens, sorts_tools=is_kimi)
        for name, text in _templates(files, config).items()
    }

    definitions = [definition]
    if str(config.get("tokenizer_class")).startswith("GPT2Tokenizer"):
        # Transformers 5 rebuilds this class from its vocabulary, and ignores how the file splits text.
        prefix_space = bool(config.get("add_prefix_space"))
        splitter = {
            "type": "ByteLevel",
            "add_prefix_space": prefix_space,
            "trim_offsets": True,
            "use_regex": True,
        }
        definitions.append(json.dumps({**json.loads(definition), "pre_tokenizer": splitter}))
    bos, generation_config = special_tokens.get("bos_token", ""), _generation_config(files)
    return [LocalTokenizer(each, templates, bos, generation_config) for each in definitions]


def _generation_config(files: "_TokenizerFiles") -> Json | None:
    """Tokenizing does not need it, so a missing or broken one is no error."""
    with suppress(OSError, ValueError):
        config = json.loads(files.read("generation_config.json") or "null")
        return config if isinstance(config, dict) else None
    return None


class LocalTokenizer:
    def __init__(
        self,
        definition: str,
        templates: dict[str, ChatTemplate],
        bos: str,
        generation_config: Json | None = None,
    ) -> None:
        self.generation_config = generation_config
        """The model's sampling defaults, if its files have them."""
        tokenizer = Tokenizer.from_str(definition)
        tokenizer.truncation = tokenizer.padding = None
        self._tokenizer = tokenizer.compile()
        self.templates = templates
        self._bos = self._tokenizer.encode(bos, add_special_tokens=False).ids
        self.think_start = self._tokenizer.token_to_id(THINK_START)
        self.think_end = self._tokenizer.token_to_id(THINK_END)
        self.has_template = "default" in templates
        marker = turn_marker(templates["default"], self._tokenizer) if self.has_template else None
        self._turns = TurnCache(self._tokenizer, marker) if marker else None

    def encode_rendered(self, text: str) -> bytes:
        return pack_tokens(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: bytes) -> str:
        return self._tokenizer.decode(unpack_tokens(tokens), skip_special_tokens=False)

    def texts_of(self, ids: Sequence[int], context: Sequence[int], hides_special: bool) -> Iterator[str]:
        """The text that each token adds after `context`. A character belongs to the token that ends it."""
        stream = self._tokenizer.decode_stream(ids=list(context), skip_special_tokens=hides_special)
        return (stream.step(each) or "" for each in ids)

    def encode(self, request: Json, rules: PromptRules) -> bytes:
        """The packed ids of a completion's `prompt` or a chat's `messages`, by an engine's rules."""
        is_chat = "messages" in request
        special = request.get("add_special_tokens") if rules.obeys_add_special_tokens else None
        special = not is_chat if special is None else bool(special)
        if not is_chat:
            return pack_tokens(self._tokenizer.encode(request["prompt"], add_special_tokens=special).ids)

        name = "tool_use" if request.get("tools") and "tool_use" in self.templates else "default"
        text, continuation = rules.render(request, self.templates[name])
        if self._turns and not special:
            tokens = self._turns.encode(text)
        else:
            tokens = pack_tokens(self._tokenizer.encode(text, add_special_tokens=special).ids)
        if continuation:
            more = self._tokenizer.encode(continuation).ids
            tokens += pack_tokens(more[1:] if more[:1] == self._bos else more)
        return tokens


class _TokenizerFiles:
    def __init__(self, source: str, may_download: bool) -> None:
        path = Path(source)
        self._folder = (
            path.parent if path.is_file() else path if path.is_dir() or path.is_absolute() else None
        )
        self._source = source
        # A cached model is assumed to be complete, so that an offline start does not wait for the hub.
        self._may_download = may_download and not self._folder and not self._is_cached()

    def read(self, name: str) -> str | None:
        path = self._folder / name if self._folder else self._from_hub(name)
        return path.read_text("utf-8-sig") if path and path.is_file() else None

    def _is_cached(self) -> bool:
        return bool(self._cached("tokenizer_config.json")) and any(map(self._cached, _VOCABULARIES))

    def _cached(self, name: str) -> Path | None:
        cached = try_to_load_from_cache(self._source, name)
        return Path(cached) if isinstance(cached, str) else None

    def _from_hub(self, name: str) -> Path | None:
        if not self._may_download:
            return self._cached(name)
        try:
            return Path(hf_hub_download(self._source, name))
        except EntryNotFoundError:
            return None


def _templates(files: _TokenizerFiles, config: dict[str, Any]) -> dict[str, str]:
    source = files.read("chat_template.jinja") or config.get("chat_template")
    source = source or json.loads(files.read("chat_template.json") or "{}").get("chat_template")
    if isinstance(source, list):
        return {each["name"]: each["template"] for each in source}
    return {"default": source} if source else {}
