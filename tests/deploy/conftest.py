import pytest

from tests.deploy.image import build
from tests.deploy.kubelet import Release
from tests.kubernetes.conftest import new_namespace, plane  # noqa: F401 - fixtures
from tests.kubernetes.test_chart import RESTRICTED


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    return build(tmp_path_factory.mktemp("image"))


@pytest.fixture
async def release(rig, tmp_path, image, new_namespace):  # noqa: F811 - a fixture
    return Release(rig, tmp_path, image, await new_namespace(**RESTRICTED))
