"""The inference routes. Each hands its request to the pipeline."""

from fastapi import APIRouter, Depends, Response
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from kvrouter.router.api.openapi import CLIENT_KEY, takes_json
from kvrouter.router.pipeline.call import Call
from kvrouter.router.protocol.apis import APIS


class _InferenceRoute(APIRoute):
    """Skips FastAPI's parsing and dependency injection. The pipeline reads the body and checks the key."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST":
            await scope["app"].state.pipeline.serve(Call(scope, receive, send), APIS[self.path])
        else:
            await super().handle(scope, receive, send)


async def _documented_only() -> None:
    """The reply is the engine's own. With `"stream": true`, it is a stream of server-sent events."""


# The dependency is for /docs only.
inference = APIRouter(tags=["inference"], route_class=_InferenceRoute, dependencies=[Depends(CLIENT_KEY)])
for _api in APIS.values():
    inference.add_api_route(
        _api.path,
        _documented_only,
        methods=["POST"],
        name=_api.name,
        summary=_api.summary,
        response_class=Response,
        openapi_extra=takes_json(_api.example),
    )
