from tests.support.doctor import faults_of, run_doctor
from tests.support.kube_stub import KubeStub
from tests.support.pods import pod_object


async def test_pods_are_found_as_serve_finds_them(rig, tmp_path):
    kube, (ready, unready) = await KubeStub.start(rig, tmp_path), await rig.engines(2)
    kube.create(pod_object("ready", ready))
    kube.create(pod_object("unready", unready, ready=False))
    kube.create(pod_object("mistyped", ready, annotations={"connector": "nickel"}))

    report = await run_doctor(kubeconfig=kube.kubeconfig, worker_selector="role=worker")

    assert {check.status for check in report.checks if check.worker == "ready"} == {"pass"}
    assert "pod_not_ready" in faults_of(report, "unready")["router", "warn"].detail
    assert "mistyped is skipped" in faults_of(report, "")["workers", "warn"].detail
    assert (len(ready.requests), len(unready.requests)) == (2, 0)
