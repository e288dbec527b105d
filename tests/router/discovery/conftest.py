import pytest

from kvrouter.router.discovery import credentials, reloader, watcher
from tests.support.kube_stub import KubeStub


@pytest.fixture(autouse=True)
def short_intervals_outside_any_cluster(monkeypatch, tmp_path):
    monkeypatch.setattr(watcher, "_FIRST_BACKOFF_S", 0.02)
    monkeypatch.setattr(watcher, "_MAX_BACKOFF_S", 0.05)
    monkeypatch.setattr(reloader, "_POLL_INTERVAL_S", 0.02)
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture
async def kube(rig, tmp_path):
    """Routers get no periodic list unless a test asks for one, so only the watch reports changes."""
    stub = await KubeStub.start(rig, tmp_path)
    rig.default_flags |= {
        "kubeconfig": stub.kubeconfig,
        "worker_selector": "role=worker",
        "relist_interval": "600",
    }
    return stub
