from itertools import count

import httpx
import pytest

from tests.kubernetes.cluster import ControlPlane, Namespace

_NUMBERS = count()


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("control-plane"))
    try:
        plane.start_etcd()
        plane.start_api_server()
        yield plane
    finally:
        plane.kill()


@pytest.fixture
async def new_namespace(plane):
    async with httpx.AsyncClient(**plane.as_admin) as client:
        yield lambda **labels: Namespace(plane, client, f"test-{next(_NUMBERS)}").open(**labels)
