"""How many workers each role needs."""

from fastapi import Response

from kvrouter.router.api.admin import admin_routes
from kvrouter.router.api.parts import SizingDep
from kvrouter.router.api.views import as_json
from kvrouter.router.scheduling.sizing.advice import SizingReport

sizing = admin_routes()


@sizing.get("/sizing", response_model=SizingReport)
async def show_sizing(sizing: SizingDep) -> Response:
    """For each model, the workers that each role needs to meet the targets, and what limits them."""
    return as_json(sizing.report())
