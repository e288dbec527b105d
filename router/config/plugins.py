"""Settings whose values are file names: each policy or connector is one module of its package.

The modules are listed but never imported here, because their packages are layers above this one.
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pkgutil import iter_modules

from kvrouter.router.config import values

CONNECTOR_PACKAGE = "kvrouter.router.handoff.connectors"
POLICY_PACKAGE = "kvrouter.router.scheduling.policies"


@cache
def module_names(package: str) -> tuple[str, ...]:
    spec = find_spec(package)
    if spec is None or spec.submodule_search_locations is None:
        raise ModuleNotFoundError(f"{package} is not a package")
    return tuple(module.name for module in iter_modules(spec.submodule_search_locations))


def module_of(package: str) -> Callable[[str], str]:
    """A parser that accepts the name of any module in the package."""
    return lambda text: values.one_of(*module_names(package))(text)
