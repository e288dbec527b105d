"""A model's tokenizer and chat template, run in this process."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer

from events.types import EngineKind
from router.prompts import sglang_chat, vllm_chat
from router.prompts.chat import Json
from router.prompts.template import ChatTemplate

CHAT_RULES = {EngineKind.VLLM: vllm_chat, EngineKind.SGLANG: sglang_chat}


class LocalTokenizer:
    def __init__(self, source: str, may_download: bool) -> None:
        """`source` is a folder, its tokenizer.json, or a name on the Hugging Face hub. This blocks."""
        files = _Files(source, may_download)
        vocabulary = files.read("tokenizer.json")
        if vocabulary is None:
            raise FileNotFoundError("no tokenizer.json there")
        tokenizer = Tokenizer.from_str(vocabulary)
        tokenizer.truncation = tokenizer.padding = None
        self._tokenizer = tokenizer.compile()

        config = json.loads(files.read("tokenizer_config.json") or "{}")
        special_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        self._bos = self._tokenizer.encode(special_tokens.get("bos_token", ""), add_special_tokens=False).ids
        self._templates = {
            name: ChatTemplate(text, special_tokens) for name, text in _templates(files, config).items()
        }

    def can_encode(self, request: Json) -> bool:
        return "messages" not in request or "default" in self._templates

    def encode(self, request: Json, kind: EngineKind) -> list[int]:
        """The ids that this kind of engine gives a completion's `prompt`, or a chat's `messages`."""
        is_chat = "messages" in request
        special = request.get("add_special_tokens") if kind is EngineKind.VLLM else None
        special = not is_chat if special is None else bool(special)
        if not is_chat:
            return self._tokenizer.encode(request["prompt"], add_special_tokens=special).ids

        name = "tool_use" if request.get("tools") and "tool_use" in self._templates else "default"
        text, continuation = CHAT_RULES[kind].render(request, self._templates[name])
        ids = self._tokenizer.encode(text, add_special_tokens=special).ids
        if continuation:
            more = self._tokenizer.encode(continuation).ids
            ids += more[1:] if more[:1] == self._bos else more
        return ids


class _Files:
    def __init__(self, source: str, may_download: bool) -> None:
        path = Path(source)
        self._folder = (
            path.parent if path.is_file() else path if path.is_dir() or path.is_absolute() else None
        )
        self._source = source
        self._may_download = may_download

    def read(self, name: str) -> str | None:
        path = self._folder / name if self._folder else self._from_hub(name)
        return path.read_text("utf-8-sig") if path and path.is_file() else None

    def _from_hub(self, name: str) -> Path | None:
        # The cache also remembers which files a model lacks, so a second start needs no network.
        cached = try_to_load_from_cache(self._source, name)
        if cached is not None or not self._may_download:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self._source, name))
        except EntryNotFoundError:
            return None


def _templates(files: _Files, config: dict[str, Any]) -> dict[str, str]:
    source = files.read("chat_template.jinja") or config.get("chat_template")
    source = source or json.loads(files.read("chat_template.json") or "{}").get("chat_template")
    if isinstance(source, list):
        return {each["name"]: each["template"] for each in source}
    return {"default": source} if source else {}
