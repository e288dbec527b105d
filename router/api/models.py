"""The models that the fleet serves, in the engines' own words."""

from fastapi import APIRouter, Depends, Response
from fastapi.responses import JSONResponse

from kvrouter.router.api.openapi import CLIENT_KEY
from kvrouter.router.api.parts import ClientDep, FleetDep

models = APIRouter(tags=["inference"], dependencies=[Depends(CLIENT_KEY)])


@models.get("/v1/models")
async def list_models(tenant: ClientDep, fleet: FleetDep) -> Response:
    cards = [card for name, card in fleet.catalog.cards.items() if tenant.may_use(name)]
    return JSONResponse({"object": "list", "data": cards})


@models.get("/v1/models/{model:path}")
async def show_model(tenant: ClientDep, fleet: FleetDep, model: str) -> Response:
    tenant.check_model(model)
    if model not in fleet.catalog.cards:
        raise fleet.catalog.unknown_model(model)
    return JSONResponse(fleet.catalog.cards[model])
