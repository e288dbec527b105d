"""Placement policies. Each module here is one, and has the two functions of `candidates.Policy`."""

from pkgutil import iter_modules

POLICIES = tuple(module.name for module in iter_modules(__path__))
