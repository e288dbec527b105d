"""The inference routes. Each hands its request to the pipeline."""

from collections.abc import Awaitable

from fastapi import APIRouter, Depends, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from kvrouter.router.api.openapi import CLIENT_KEY, takes_json
from kvrouter.router.pipeline.call import Call
from kvrouter.router.protocol.other_apis import ALL_APIS

_AUDIO_FIELDS = {"file": {"type": "string", "format": "binary"}, "model": {"type": "string"}}
_AUDIO_SCHEMA = {"type": "object", "properties": _AUDIO_FIELDS, "required": ["file"]}
_TAKES_AUDIO = {
    "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _AUDIO_SCHEMA}}}
}


_SEND = "kvrouter.send"


def keeping_send(app: ASGIApp) -> ASGIApp:
    """FastAPI wraps `send` twice to handle errors. The pipeline handles its own, and sends every chunk."""

    def kept(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        scope[_SEND] = send
        return app(scope, receive, send)

    return kept


class _InferenceRoute(APIRoute):
    """Skips FastAPI's parsing and dependency injection. The pipeline reads the body and checks the key."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST":
            await scope["app"].state.pipeline.serve(Call(scope, receive, scope[_SEND]), ALL_APIS[self.path])
        else:
            await super().handle(scope, receive, send)


async def _documented_only() -> None:
    """The reply is the engine's own. With `"stream": true`, it is a stream of server-sent events."""


# The dependency is for /docs only.
inference = APIRouter(tags=["inference"], route_class=_InferenceRoute, dependencies=[Depends(CLIENT_KEY)])
for _api in ALL_APIS.values():
    inference.add_api_route(
        _api.path,
        _documented_only,
        methods=["POST"],
        name=_api.name,
        summary=_api.summary,
        response_class=Response,
        openapi_extra=_TAKES_AUDIO if _api.takes_form else takes_json(_api.example),
    )
