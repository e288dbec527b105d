"""SGLang's own `/generate`. Each event of its streams repeats all the output so far."""

import uuid
from typing import Any

import msgspec

from kvrouter.simulator.api.output import Step
from kvrouter.simulator.api.replies import Reply, hit_of
from kvrouter.simulator.http.body import Body, Json, carry_over, convert
from kvrouter.simulator.http.errors import ApiError


class _Sampling(msgspec.Struct):
    max_new_tokens: int = 128
    n: int = 1
    stop: str | list[str] | None = None
    ignore_eos: bool = False
    sampling_seed: int | None = None


class _GenerateRequest(msgspec.Struct):
    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    sampling_params: _Sampling | None = None


def parse_generate(document: Any, kind: str) -> Body:
    request = convert(document, _GenerateRequest)
    sampling = request.sampling_params or _Sampling()
    body = carry_over(document, ("stream", "rid", "lora_path", "cache_salt"))
    body.prompt = request.input_ids if request.text is None else request.text
    body.max_tokens, body.n, body.seed = sampling.max_new_tokens, sampling.n, sampling.sampling_seed
    body.stop, body.ignore_eos = sampling.stop, sampling.ignore_eos
    return body


class GenerateReply(Reply):
    def error_events(self, error: ApiError) -> list[Json]:
        """The scheduler's refusals and failed transfers end a request as an abort with a status."""
        reason = {"type": "abort", "message": str(error), "status_code": error.status}
        return [{"text": "", "output_ids": [], "meta_info": {"id": self.id, "finish_reason": reason}}]

    def whole(self, handoff: Json | None) -> Any:
        results = [self._result(index) for index in range(len(self.outputs))]
        return results if self._has_several else results[0]

    def token_events(self, index: int, step: Step) -> list[Json]:
        return [self._result(index) | ({"index": index} if self._has_several else {})]

    def closing_events(self) -> list[Json]:
        return []

    @property
    def _has_several(self) -> bool:
        return self._body.is_batch or len(self.outputs) > 1

    def _make_id(self, request_id: str | None) -> str:
        return self._body.rid if isinstance(self._body.rid, str) else uuid.uuid4().hex

    def _result(self, index: int) -> Json:
        output = self.outputs[index]
        meta_info = {
            "id": self.id,
            "finish_reason": output.finish_reason and {"type": output.finish_reason},
            "prompt_tokens": len(output.sequence.prompt.tokens),
            "completion_tokens": len(output.tokens),
            "cached_tokens": hit_of(self._legs[index]),
        }
        return {"text": output.text_of("text"), "output_ids": list(output.tokens), "meta_info": meta_info}
