"""Runs a call through an ASGI application. Its replies are short, so they go out whole."""

from starlette.types import ASGIApp, Message

from kvrouter.router.pipeline.call import Call


async def run_asgi(app: ASGIApp, call: Call, body_limit: int) -> str | None:
    """Returns the path of the route that took it, with its placeholders."""
    start: Message = {}
    parts: list[bytes] = []

    async def receive() -> Message:
        with call:
            return {"type": "http.request", "body": await call.body(body_limit)}

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            start.update(message)
            return
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            headers = [each for each in start["headers"] if each[0] != b"content-length"]
            call.answer(start["status"], headers, b"".join(parts))

    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "scheme": "http",
        "method": call.method.decode(),
        "root_path": "",
        "path": call.path,
        "query_string": call.query,
        "headers": call.headers,
        "call": call,
    }
    await app(scope, receive, send)
    return getattr(scope.get("route"), "path", None)
