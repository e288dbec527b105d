import pytest


@pytest.fixture
async def redis(rig):
    """Every router of the test uses this server, unless it is told otherwise."""
    server = await rig.redis()
    rig.default_flags["redis"] = server.url
    return server
