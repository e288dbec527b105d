"""The models that the fleet serves, in the engines' own words, and their aliases."""

from fastapi import APIRouter, Depends, Response
from fastapi.responses import JSONResponse

from kvrouter.router.api.openapi import CLIENT_KEY
from kvrouter.router.api.parts import AliasesDep, ClientDep, FleetDep

models = APIRouter(tags=["inference"], dependencies=[Depends(CLIENT_KEY)])


@models.get("/v1/models")
async def list_models(tenant: ClientDep, aliases: AliasesDep) -> Response:
    cards = [card for name, card in aliases.cards().items() if tenant.may_use(name)]
    return JSONResponse({"object": "list", "data": cards})


@models.get("/v1/models/{model:path}")
async def show_model(tenant: ClientDep, fleet: FleetDep, aliases: AliasesDep, model: str) -> Response:
    tenant.check_model(model)
    if model not in (cards := aliases.cards()):
        raise fleet.catalog.unknown_model(model).listing_only(tenant.may_use)
    return JSONResponse(cards[model])
