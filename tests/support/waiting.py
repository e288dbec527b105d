import asyncio
import inspect


async def eventually(condition, within=20.0):
    """Poll a sync or async condition until it is truthy, and return its value."""
    deadline = asyncio.get_running_loop().time() + within
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if asyncio.get_running_loop().time() > deadline:
            raise AssertionError(f"still false after {within} s: {inspect.getsource(condition).strip()}")
        await asyncio.sleep(0.005)
