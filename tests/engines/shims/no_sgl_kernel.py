"""Installed as `sgl_kernel`, which has no CPU wheel. With the torch back ends, SGLang only imports it."""

import sys
from importlib.machinery import ModuleSpec


def __getattr__(name):
    # SGLang has a fallback of its own for scalar_type.
    if name.startswith("__") or name == "scalar_type":
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return missing


class Submodules:
    def find_spec(self, name, path, target=None):
        is_ours = name.startswith("sgl_kernel.") and "scalar_type" not in name
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(Submodules())
