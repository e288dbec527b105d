import pytest

from tests.deploy.image import build
from tests.kubernetes.conftest import new_namespace, plane  # noqa: F401 - fixtures


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    return build(tmp_path_factory.mktemp("image"))
