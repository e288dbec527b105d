"""Work that must finish after its client has gone, such as a leg that frees KV on an engine."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from kvrouter.events.time_slicer import end_tasks
from kvrouter.router.errors import ApiError, drop_tracebacks

log = logging.getLogger(__name__)

_MAX_TASKS = 4096


class BackgroundTasks:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def adopt(self, work: asyncio.Task[Any] | Coroutine[Any, Any, Any], timeout_s: float) -> None:
        """Run `work` for at most `timeout_s`. With too many tasks, it is cancelled at its first await."""
        task = work if isinstance(work, asyncio.Task) else asyncio.create_task(work)
        loop = asyncio.get_running_loop()
        timer = loop.call_later(timeout_s if len(self._tasks) < _MAX_TASKS else 0, task.cancel)
        self._tasks.add(task)

        def ended(_: object) -> None:
            timer.cancel()
            self._tasks.remove(task)
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, ApiError):
                log.error("a leg that outlived its request failed", exc_info=error)
            else:
                drop_tracebacks(error)

        task.add_done_callback(ended)

    async def close(self, grace_s: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_s)
        await end_tasks(*self._tasks)
