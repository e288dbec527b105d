"""The models that the fleet serves, in the engines' own words."""

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse

from kvrouter.router.api.openapi import CLIENT_KEY
from kvrouter.router.api.parts import FleetDep, TenantsDep


async def _check_client(request: Request, tenants: TenantsDep) -> None:
    tenants.identify(request.scope["headers"])


models = APIRouter(tags=["inference"], dependencies=[Depends(CLIENT_KEY), Depends(_check_client)])


@models.get("/v1/models")
async def list_models(fleet: FleetDep) -> Response:
    return JSONResponse({"object": "list", "data": list(fleet.catalog.cards.values())})


@models.get("/v1/models/{model:path}")
async def show_model(fleet: FleetDep, model: str) -> Response:
    if model not in fleet.catalog.cards:
        raise fleet.catalog.unknown_model(model)
    return JSONResponse(fleet.catalog.cards[model])
