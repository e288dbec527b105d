"""Hides containers from the garbage collector, whose full passes would otherwise grow with the index."""

import ctypes
from collections.abc import Callable

untrack: Callable[[object], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)
"""Only for a list, tuple or array. It is freed with its last reference, but never as part of a cycle."""
