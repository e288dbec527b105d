"""Reads a stream of any API as a strict client would, and fails on anything that is out of place."""

import json
from dataclasses import dataclass, field


@dataclass
class Streamed:
    parts: list = field(default_factory=list)
    """Each is its kind, or a tool's name, and its text."""
    ending: tuple | None = None
    usage: dict = field(default_factory=dict)
    has_error: bool = False

    def add(self, kind, text):
        if text and self.parts and self.parts[-1][0] == kind:
            self.parts[-1][1] += text
        elif text:
            self.parts.append([kind, text])

    def end(self, *ending):
        assert self.ending is None
        self.ending = ending

    def leads_to(self, whole):
        """Whether it has only what `whole` begins with."""
        if not self.parts:
            return True
        *done, (kind, text) = self.parts
        rest = whole.parts[len(done) :]
        return (
            done == whole.parts[: len(done)] and rest and rest[0][0] == kind and rest[0][1].startswith(text)
        )


def read_stream(path, text):
    assert text.endswith("\n\n")
    assert 'token_ids":[' not in text
    payloads = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    events = [json.loads(each) for each in payloads if each != "[DONE]"]
    streamed = Streamed(has_error=any(each.get("error") for each in events))
    if path == "/v1/messages":
        _read_messages(events, streamed)
    elif path == "/v1/responses":
        _read_responses(events, streamed)
    else:
        assert payloads.index("[DONE]") == len(payloads) - 1
        _read_choices([each for each in events if "error" not in each], streamed)
    assert streamed.has_error or streamed.ending
    return streamed


def _read_choices(events, streamed):
    assert len({(each["id"], each["created"]) for each in events}) <= 1
    calls = []
    for position, event in enumerate(events):
        if usage := event.get("usage"):
            assert (event["choices"], position) == ([], len(events) - 1)
            assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
            assert (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0) <= usage[
                "prompt_tokens"
            ]
            streamed.usage = {"prompt": usage["prompt_tokens"], "output": usage["completion_tokens"]}
            if reasoning := (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"):
                streamed.usage["reasoning"] = reasoning
        for choice in event["choices"]:
            assert streamed.ending is None
            delta = choice.get("delta", {})
            assert "delta" not in choice or bool(delta.get("role")) == (position == 0)
            streamed.add("reasoning", delta.get("reasoning") or delta.get("reasoning_content"))
            streamed.add("text", delta.get("content") or choice.get("text"))
            for call in delta.get("tool_calls") or ():
                if call.get("id"):
                    calls.append([call["function"]["name"], ""])
                    streamed.parts.append(calls[-1])
                assert call["index"] == len(calls) - 1
                calls[-1][1] += call["function"].get("arguments") or ""
            if choice["finish_reason"]:
                streamed.end(choice["finish_reason"], choice.get("stop_reason") or choice.get("matched_stop"))


def _read_messages(events, streamed):
    is_open = False
    for position, event in enumerate(events):
        assert (event["type"] == "message_start") == (position == 0) or event["type"] == "error"
        assert (event["type"] in ("message_stop", "error")) == (position == len(events) - 1)
        match event["type"]:
            case "message_start":
                usage = event["message"]["usage"]
                streamed.usage["prompt"] = sum(value for name, value in usage.items() if "input" in name)
            case "content_block_start":
                assert (is_open, event["index"]) == (False, len(streamed.parts))
                block, is_open = event["content_block"], True
                streamed.parts.append([block.get("name", block["type"].replace("thinking", "reasoning")), ""])
            case "content_block_delta":
                assert (is_open, event["index"]) == (True, len(streamed.parts) - 1)
                delta = event["delta"]
                if delta["type"] == "signature_delta":
                    streamed.usage["signatures"] = streamed.usage.get("signatures", 0) + 1
                else:
                    name = {"text": "text", "reasoning": "thinking"}.get(
                        streamed.parts[-1][0], "partial_json"
                    )
                    streamed.parts[-1][1] += delta[name]
            case "content_block_stop":
                assert (is_open, event["index"]) == (True, len(streamed.parts) - 1)
                is_open = False
            case "message_delta":
                assert not is_open
                streamed.end(event["delta"]["stop_reason"], event["delta"].get("stop_sequence"))
                streamed.usage["output"] = event["usage"]["output_tokens"]


def _read_responses(events, streamed):
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert len({each["response"]["id"] for each in events if "response" in each}) == 1
    assert [each["type"] for each in events].count("response.created") <= 1
    item, done = None, []
    for event in events:
        name = event["type"].removeprefix("response.")
        if "item_id" in event:
            assert (event["item_id"], event["output_index"]) == (item["id"], len(done))
        if name == "output_item.added":
            assert (item, event["output_index"]) == (None, len(done))
            item = event["item"]
            streamed.parts.append([item.get("name", item["type"].replace("message", "text")), ""])
        elif name.endswith(".delta"):
            streamed.parts[-1][1] += event["delta"]
        elif name == "output_item.done":
            assert (event["item"]["id"], _text_in(event["item"])) == (item["id"], streamed.parts[-1][1])
            item, done = None, [*done, event["item"]]
        elif name.endswith(".done"):
            assert _text_in(event.get("part", event)) == streamed.parts[-1][1]
        elif name in ("completed", "incomplete"):
            response, usage = event["response"], event["response"]["usage"]
            assert (item, event) == (None, events[-1])
            assert list(map(_text_in, response["output"])) == list(map(_text_in, done))
            streamed.end(
                name, response["status"], response["incomplete_details"], response["max_output_tokens"]
            )
            streamed.ending += tuple(each["status"] for each in response["output"])
            streamed.usage = {"prompt": usage["input_tokens"], "output": usage["output_tokens"]}
            streamed.usage["reasoning"] = usage["output_tokens_details"]["reasoning_tokens"]


def _text_in(holder):
    if holder.get("content"):
        return "".join(part["text"] for part in holder["content"])
    return holder.get("arguments", holder.get("text"))
