"""Starts a process, and reads what Linux says of it."""

import asyncio
import ctypes
import os
import time
from contextlib import suppress
from pathlib import Path

_QUIET_LOOKS = 5
_LOOK_S = 0.01


async def spawn(stack, *command, stdout=asyncio.subprocess.PIPE, **streams):
    """It is killed when the stack closes."""
    process = await asyncio.create_subprocess_exec(*map(str, command), stdout=stdout, **streams)
    stack.push_async_callback(kill, process)
    return process


async def kill(process):
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()


def cpu_seconds(pid):
    """User and system time, of all its threads."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def children(pid):
    return [int(each) for thread in _threads(pid) for each in (thread / "children").read_text().split()]


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


async def until_quiet(pid):
    """Wait until no thread has wanted to run for several looks in a row."""
    quiet = 0
    while quiet < _QUIET_LOOKS:
        await asyncio.sleep(_LOOK_S)
        quiet = 0 if any(map(_is_runnable, _threads(pid))) else quiet + 1


def _threads(pid):
    return Path(f"/proc/{pid}/task").iterdir()


def _is_runnable(thread):
    try:
        return (thread / "stat").read_text().rpartition(")")[2].split()[0] == "R"
    except (FileNotFoundError, ProcessLookupError):
        return False
