"""Takes secrets out of text. A value that is recognised as a secret anywhere is masked everywhere."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any
from urllib.parse import quote, unquote

from kvrouter.router.config.settings import SCALARS, Settings

MASK = "[redacted]"

_SECRET_NAME = (
    r"(?:api[-_]?keys?|[-_.]keys?|secrets?|password|passwd|passphrase|[-_]pwd|credentials?|authorization"
    r"|(?:hf|hub|auth|access|api|bearer|session|refresh|admin|service|github|id)[-_]?token"
    r"|cookie|otlp[-_]\w{0,20}headers)(?:_[a-z0-9]{1,4})?"
)
_IS_SECRET_NAME = re.compile(rf"(?:{_SECRET_NAME}|^token|^key)$", re.IGNORECASE).search
_QUOTED = r"""\\"[^"\n]*?\\"|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_BARE = r"""[^\s,;&"'\\)}\]\[][^\s,;&"'\\)}\]]*"""
_VALUE = rf"(?P<value>\[(?:\s?(?:{_QUOTED}),?){{1,64}}\]|{_QUOTED}|{_BARE})"
_SCHEME = r"(?:(?:bearer|basic)\s+)?"
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"://[^\s/:@\"']{0,256}:(?P<value>[^\s\"']{1,512})@",
        r"://(?P<value>[^\s/:@\"']{1,512})@",
        r"\bbearer\s+(?P<value>[^\s\"'\\,]{4,})",
        rf"""(?:{_SECRET_NAME}|\btoken(?!: \d+\b))\\?["']?[ \t]{{0,4}}[=:][ \t]{{0,4}}{_SCHEME}{_VALUE}""",
        r"--api-key[ \t]+(?P<value>[^\s\"'\[-]\S*(?: [^\s-]\S*){0,64})",  # vLLM takes several.
        rf"""--[\w-]{{0,40}}?{_SECRET_NAME}(?:[ \t]+|["'], ?)(?!--){_VALUE}""",
        r"\b(?P<value>(?:sk-|hf_|ghp_)[a-z0-9][\w-]{19,}|(?-i:AKIA)[A-Z0-9]{16})",
        r"(?<![\w-])(?P<value>eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)",
    )
]
# Only lines with one of these can match a pattern. Searching all of a large fleet's metrics takes minutes.
_HINTS = (
    *("key", "secret", "pass", "pwd", "credential", "authorization", "cookie", "headers", "bearer", "@"),
    *("sk-", "hf_", "ghp_", "akia", "eyj", *(f"token{after}" for after in "=:\\\"' \t")),
)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z)", re.DOTALL
)
# With request logging on, the engines write their users' prompts and replies.
_USER_FIELDS = (
    "prompt|text|messages|content|input|output|cache_salt|JSON body|obj"
    "|(?:prompt_|output_)?token_ids|(?:origin_)?input_ids|output_ids"
)
_USER_TEXT = re.compile(rf"""(\b(?:{_USER_FIELDS})\\?["']?(?:=|: ?))(?:\\?["']|[\[{{]|\w+\().*""")
_NOT_SECRETS = {"none", "null", "true", "false", "", "(set)", MASK, "***"}
# A shorter value would be found inside other words.
_DISTINCT_LENGTH = 8
_MAX_SECRETS = 1000


class Redactor:
    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        self._secrets: list[str] = []
        """The longest first, since one may hold another."""
        given = [getattr(settings, name) for name, setting in SCALARS.items() if not setting.repr]
        if settings.redis:
            given += [value for name, value in settings.redis.options.items() if name.endswith("password")]
        self._add(filter(None, given))
        self._learn_values(value for name, value in environ.items() if _IS_SECRET_NAME(name))

    def learn(self, value: Any, is_secret: bool = False) -> None:
        """Remember the secrets in a text or any JSON value, to mask them wherever they appear."""
        if isinstance(value, dict):
            for name, each in value.items():
                self.learn(each, is_secret or bool(_IS_SECRET_NAME(name)))
        elif isinstance(value, list):
            for each, follows_flag in _with_flags(value):
                self.learn(each, is_secret or follows_flag)
        elif isinstance(value, str):
            self._learn_values([value] * is_secret)
            for line, is_suspect in _lines(value):
                for found in (each for pattern in _PATTERNS if is_suspect for each in pattern.finditer(line)):
                    parts = re.findall(_QUOTED, found["value"]) or found["value"].split()
                    self._learn_values(each.strip("\\\"'") for each in parts)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            if len(secret) >= _DISTINCT_LENGTH:
                text = text.replace(secret, MASK)
            elif secret in text:
                text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, text)
        lines = _lines(_PRIVATE_KEY.sub(MASK, text))
        return "".join(reduce(_masked, _PATTERNS, line) if is_suspect else line for line, is_suspect in lines)

    def log(self, text: str) -> str:
        return _USER_TEXT.sub(rf"\1{MASK}", self.text(text))

    def json(self, value: Any, is_secret: bool = False) -> Any:
        if isinstance(value, dict):
            return {
                self.text(name): self.json(each, is_secret or bool(_IS_SECRET_NAME(name)))
                for name, each in value.items()
            }
        if isinstance(value, list):
            return [self.json(each, is_secret or follows_flag) for each, follows_flag in _with_flags(value)]
        if is_secret and str(value).lower() not in _NOT_SECRETS:
            return MASK
        return self.text(value) if isinstance(value, str) else value

    def _learn_values(self, values: Iterable[str]) -> None:
        for value in values:
            if len(self._secrets) < _MAX_SECRETS and _DISTINCT_LENGTH <= len(value) <= 4096:
                self._add([value])

    def _add(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            if secret.lower() not in _NOT_SECRETS and secret not in self._secrets:
                in_url = quote(secret, safe="", errors="replace")
                forms = {secret, unquote(secret), in_url, json.dumps(secret)[1:-1]}
                self._secrets = sorted(forms.union(self._secrets), key=len, reverse=True)


def _lines(text: str) -> Iterable[tuple[str, bool]]:
    """Each line, and whether it may hold a secret."""
    lower = text.lower()
    if not (hints := [hint for hint in _HINTS if hint in lower]):
        return [(text, False)]
    lines = text.splitlines(keepends=True)
    return ((line, any(map(line.lower().__contains__, hints))) for line in lines)


def _with_flags(values: list[Any]) -> Iterable[tuple[Any, bool]]:
    """In a command line, each argument and whether it belongs to a flag that takes a secret."""
    is_secret = False
    for value in values:
        is_flag = isinstance(value, str) and value.startswith("--")
        yield value, is_secret and not is_flag
        is_secret = bool(_IS_SECRET_NAME(value)) if is_flag else is_secret


def _masked(line: str, pattern: re.Pattern[str]) -> str:
    def mask(found: re.Match[str]) -> str:
        if found["value"].strip("\\\"'").lower() in _NOT_SECRETS:
            return found[0]
        return line[found.start() : found.start("value")] + MASK + line[found.end("value") : found.end()]

    return pattern.sub(mask, line)
