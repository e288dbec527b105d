"""Finds the engine profiles: every module or sub-package of `engines` that defines `PROFILE`."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from kvrouter.router import engines
from kvrouter.router.engines.profile import EngineProfile

DEFAULT_KIND = "vllm"
"""Assumed for a worker that has not been probed, or that does not say what it is."""


@cache
def profiles() -> dict[str, EngineProfile]:
    """All profiles, by kind."""
    modules = [import_module(f"{engines.__name__}.{each.name}") for each in iter_modules(engines.__path__)]
    return {module.PROFILE.kind: module.PROFILE for module in modules if hasattr(module, "PROFILE")}


def profile_of(kind: str) -> EngineProfile:
    return profiles()[kind]
