"""Reads and deletes stored responses. The router answers these itself."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response

from kvrouter.router.api.openapi import CLIENT_KEY
from kvrouter.router.api.parts import ClientDep, StoredResponsesDep
from kvrouter.router.errors import ApiError

responses = APIRouter(prefix="/v1/responses", tags=["inference"], dependencies=[Depends(CLIENT_KEY)])


@responses.get("/{response_id}")
async def show_response(
    tenant: ClientDep, stored: StoredResponsesDep, response_id: str, stream: bool = False
) -> Response:
    """A stored response, as its client got it."""
    if stream:
        raise ApiError(400, "invalid_parameter", "A stored response cannot be streamed again.", "stream")
    return Response(await stored.get(tenant.name, response_id), media_type="application/json")


@responses.delete("/{response_id}")
async def delete_response(
    tenant: ClientDep, stored: StoredResponsesDep, response_id: str
) -> dict[str, str | bool]:
    """The responses that continue it keep its items as their history."""
    await stored.delete(tenant.name, response_id)
    return {"id": response_id, "object": "response", "deleted": True}


@responses.get("/{response_id}/input_items")
async def list_input_items(
    tenant: ClientDep,
    stored: StoredResponsesDep,
    response_id: str,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """What the model was given for this response, with the items of earlier turns."""
    items = await stored.input_items(tenant.name, response_id)
    return Response(items.page(after, limit, order == "desc"), media_type="application/json")
