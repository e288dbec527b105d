import asyncio
import inspect


async def eventually(condition, within=20.0):
    """Poll a sync or async condition until it is truthy, and return its value."""
    began_at = asyncio.get_running_loop().time()
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if (waited_s := asyncio.get_running_loop().time() - began_at) > within:
            raise AssertionError(f"still false after {within} s: {inspect.getsource(condition).strip()}")
        # A poll is often a scrape of the router, so a long wait would otherwise keep a core busy.
        await asyncio.sleep(min(0.005 + waited_s / 10, 0.03))
