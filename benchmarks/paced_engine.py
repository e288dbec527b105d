"""An engine with a context of a million tokens, which computes nothing and streams at a fixed pace."""

import asyncio
import resource
import sys

import uvloop

from tests.support.stub import STREAM_HEAD, Stub, chunk, reply

PACE_S = 0.2
_EVENT = b'data: {"id":"1","object":"text_completion","choices":[{"index":0,"text":" word"}]}\n\n'


def allow_many_sockets():
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 10_000), hard_limit))


async def main(model):
    async def complete(call):
        stub.calls.clear()
        if b'"stream": true' not in call.body[:200]:
            return reply({"choices": [], "received_bytes": len(call.body)})
        call.writer.write(STREAM_HEAD)
        while not call.writer.is_closing():
            call.writer.write(chunk(_EVENT))
            await asyncio.sleep(PACE_S)
        return None

    card = {"id": model, "owned_by": "vllm", "max_model_len": 2**20}
    stub = Stub(**{"/v1/models": reply({"data": [card]}), "/v1/completions": complete})
    await stub.start()
    print(stub.url, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    allow_many_sockets()
    uvloop.run(main(sys.argv[1]))
