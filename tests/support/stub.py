"""An HTTP server whose replies a test writes itself, byte for byte if need be."""

import asyncio
import json
from dataclasses import dataclass
from urllib.parse import parse_qsl

STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def reply(body, status=200):
    body = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
    head = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


@dataclass
class Call:
    path: str
    headers: dict
    body: bytes
    writer: asyncio.StreamWriter
    reader: asyncio.StreamReader
    query: dict


class Stub:
    """`routes` maps a path to the bytes of a reply, or to an async function that takes the call."""

    def __init__(self, kind="vllm", **routes):
        models = {"data": [{"id": "sim", "owned_by": kind}]}
        self.routes = {"/v1/models": reply(models), "/health": reply(""), **routes}
        self.calls = []
        self.connections = 0
        self.open_writers = set()

    async def start(self, host="127.0.0.1", ssl=None):
        self._server = await asyncio.start_server(self._serve, host, 0, ssl=ssl, backlog=1024)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if ssl else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"

    async def stop(self):
        self._server.close()
        self.drop_connections()

    def drop_connections(self):
        for writer in list(self.open_writers):
            writer.transport.abort()

    def calls_to(self, path):
        return [call for call in self.calls if call.path == path]

    async def _serve(self, reader, writer):
        self.connections += 1
        self.open_writers.add(writer)
        try:
            while not writer.is_closing():
                request, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                path, _, query = request.split()[1].partition("?")
                call = Call(path, headers, body, writer, reader, dict(parse_qsl(query)))
                self.calls.append(call)
                route = self.routes.get(call.path, reply({"detail": "Not Found"}, 404))
                if answer := route if isinstance(route, bytes) else await route(call):
                    writer.write(answer)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self.open_writers.discard(writer)
            writer.close()
