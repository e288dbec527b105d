"""An engine that keeps no byte of a chat, however large, and answers it with an endless stream."""

import asyncio
import sys

import httptools
import uvloop

from benchmarks.paced_engine import allow_many_sockets
from tests.support.stub import STREAM_HEAD, chunk, reply

_EVENT = chunk(b'data: {"object":"chat.completion.chunk","choices":[{"delta":{"content":" word"}}]}\n\n')


class Sink(asyncio.Protocol):
    def __init__(self, model, pace_s):
        self._pace_s = pace_s
        models = reply({"data": [{"id": model, "owned_by": "vllm", "max_model_len": 2**17}]})
        self._replies = {b"/v1/models": models, b"/health": reply("")}
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_url(self, path):
        self._path = path

    def on_message_complete(self):
        if self._path == b"/v1/chat/completions":
            self._stream(STREAM_HEAD)
        else:
            self._transport.write(self._replies.get(self._path, reply("", 404)))

    def _stream(self, head=b""):
        if not self._transport.is_closing():
            self._transport.write(head + _EVENT)
            asyncio.get_running_loop().call_later(self._pace_s, self._stream)


async def main(model, pace_s):
    server = await asyncio.get_running_loop().create_server(
        lambda: Sink(model, pace_s), "127.0.0.1", 0, backlog=4096
    )
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    allow_many_sockets()
    uvloop.run(main(sys.argv[1], float(sys.argv[2])))
