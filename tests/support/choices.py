"""Reads a reply that has several choices, streamed or not."""

import json

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def events_of(text):
    *events, done = (line.removeprefix("data: ") for line in text.split("\n\n") if line)
    assert done == "[DONE]"
    return [json.loads(each) for each in events]


def content_of(answer, is_stream):
    """The text of each choice by its index, and every usage."""
    assert answer.status_code == 200, answer.text
    parts = events_of(answer.text) if is_stream else [answer.json()]
    if isinstance(parts[0], list):
        return dict(enumerate(each["text"] for each in parts[0])), []
    if "meta_info" in parts[0]:
        return {each["index"]: each["text"] for each in parts}, []
    texts = {}
    for choice in (choice for part in parts for choice in part["choices"]):
        text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        texts[choice["index"]] = texts.get(choice["index"], "") + text
    return texts, [each["usage"] for each in parts if each.get("usage")]
