"""How long a job keeps the event loop from everything else."""

import asyncio
import time


async def longest_turn(job):
    """The job's result, and the most CPU seconds in one turn. So other processes do not add to it."""
    task, longest_s = asyncio.create_task(job), 0.0
    while not task.done():
        before = time.thread_time()
        await asyncio.sleep(0)
        longest_s = max(longest_s, time.thread_time() - before)
    return task.result(), longest_s
