"""Joins the replies to a request's samples into the one reply that a single engine would have sent.

Each sample has all the request's prompts. As in the engines' own replies, the choices of one prompt are
numbered together, and usage counts each prompt once.
"""

from typing import Any

import msgspec
from msgspec import Raw

from kvrouter.router.protocol.outputs import NULL
from kvrouter.router.protocol.sse import encode_event, payloads

Fields = dict[str, Any]

_DONE = b"[DONE]"
_OUTPUT_COUNTS = ("completion_tokens", "reasoning_tokens")
# SGLang's extension has a list for these, with an entry for each choice. Its others are the first choice's.
_EXTENSIONS_BY_CHOICE = ("output_ids", "spec_tokens_details")

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_entries = msgspec.json.Decoder(list[dict[str, Raw]] | dict[str, Raw]).decode


def _entries(payload: bytes | Raw) -> list[Fields]:
    entries = _decode_entries(payload)
    return entries if isinstance(entries, list) else [entries]


class Joiner:
    """For SGLang's /generate, whose reply is a list of results. Unreadable input raises msgspec's errors."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._entries: dict[int, Fields] = {}

    def add_reply(self, sample: int, reply: bytes) -> None:
        for prompt, entry in enumerate(_entries(reply)):
            self._entries[prompt * self._samples + sample] = entry

    def reply(self) -> bytes:
        """Call it once every sample's reply has been added."""
        return msgspec.json.encode(self._in_order())

    def events(self, sample: int, events: bytes) -> bytes:
        """What the client gets at once of a sample's whole events."""
        found = (_decode_fields(each) for each in payloads(events) if each.strip() != _DONE)
        joined = (self._event(sample, each) for each in found)
        return b"".join(encode_event(msgspec.json.encode(each)) for each in joined if each)

    def last_events(self) -> bytes:
        """Call it once every sample's stream has ended."""
        return encode_event(_DONE)

    def _event(self, sample: int, event: Fields) -> Fields | None:
        return self._renumbered(sample, event)

    def _renumbered(self, sample: int, entry: Fields) -> Fields:
        prompt = msgspec.json.decode(entry["index"], type=int) if "index" in entry else 0
        return entry | {"index": prompt * self._samples + sample}

    def _in_order(self) -> list[Fields]:
        return [self._entries[index] for index in sorted(self._entries)]


class ChoicesJoiner(Joiner):
    """For chats and completions."""

    def __init__(self, samples: int) -> None:
        super().__init__(samples)
        self._envelope: Fields = {}
        self._usage: dict[int, Fields] = {}
        self._extensions: dict[int, Fields] = {}

    def add_reply(self, sample: int, reply: bytes) -> None:
        fields = _decode_fields(reply)
        for choice in self._choices(sample, fields):
            self._entries[choice["index"]] = choice
        self._note_totals(sample, fields)
        if sample == 0:
            self._envelope = fields

    def reply(self) -> bytes:
        return msgspec.json.encode(self._envelope | {"choices": self._in_order()} | self._totals())

    def last_events(self) -> bytes:
        ending: list[Fields] = [
            self._envelope | {"choices": [], name: value} for name, value in self._totals().items()
        ]
        return b"".join(encode_event(msgspec.json.encode(each)) for each in ending) + super().last_events()

    def _event(self, sample: int, event: Fields) -> Fields | None:
        if not self._envelope:  # Clients expect one id for the whole stream.
            names = ("id", "object", "created", "model")
            self._envelope = {name: event[name].copy() for name in names if name in event}
        if choices := self._choices(sample, event):
            return event | self._envelope | {"choices": choices}
        self._note_totals(sample, event)
        return None

    def _choices(self, sample: int, fields: Fields) -> list[Fields]:
        return [self._renumbered(sample, each) for each in _entries(fields.get("choices", b"[]"))]

    def _note_totals(self, sample: int, fields: Fields) -> None:
        for name, by_sample in (("usage", self._usage), ("sglext", self._extensions)):
            if fields.get(name, NULL) != NULL:
                by_sample[sample] = by_sample.get(sample, {}) | msgspec.json.decode(fields[name], type=Fields)

    def _totals(self) -> Fields:
        totals = {"sglext": _joined_extensions(self._extensions), "usage": _joined_usage(self._usage)}
        return {name: value for name, value in totals.items() if value}


def _joined_usage(by_sample: dict[int, Fields]) -> Fields | None:
    if not by_sample:
        return None
    every = [by_sample[sample] for sample in sorted(by_sample)]
    usage = every[0] | _sums(every, _OUTPUT_COUNTS)
    usage["total_tokens"] = usage.get("prompt_tokens", 0) + usage.get("completion_tokens", 0)
    if details := usage.get("completion_tokens_details"):
        others = [each.get("completion_tokens_details") or {} for each in every]
        usage["completion_tokens_details"] = details | _sums(others, tuple(details))
    return usage


def _sums(every: list[Fields], names: tuple[str, ...]) -> Fields:
    counted = [name for name in names if every[0].get(name) is not None]
    return {name: sum(each.get(name) or 0 for each in every) for name in counted}


def _joined_extensions(by_sample: dict[int, Fields]) -> Fields:
    joined = dict(by_sample.get(0, {}))
    for name in joined.keys() & _EXTENSIONS_BY_CHOICE:
        values = [by_sample[sample].get(name, []) for sample in sorted(by_sample)]
        joined[name] = [item for each in values for item in (each if isinstance(each, list) else [each])]
    return joined
