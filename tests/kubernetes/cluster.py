"""A control plane on loopback. It has no kubelet and no controllers, so tests write each pod's status."""

import asyncio
import os
import secrets
import ssl
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import trustme
import yaml

from tests.support.rig import free_port

CHART = Path(__file__).parents[2] / "charts" / "kvrouter"
_PROGRAMS = Path(__file__).parents[2] / ".tools" / "kubernetes" / "bin"
_START_TIMEOUT_S = 180


class ControlPlane:
    def __init__(self, folder):
        assert (_PROGRAMS / "kube-apiserver").exists(), "run tests/kubernetes/install.sh first"
        self.folder, self.port = folder, free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self._etcd_url, self._processes = f"http://127.0.0.1:{free_port()}", {}
        authority, token = trustme.CA(), secrets.token_hex(16)
        authority.cert_pem.write_to_path(folder / "ca.crt")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        authority.issue_cert("tokens").private_key_pem.write_to_path(folder / "signing.key")
        (folder / "users.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.as_admin = {
            "base_url": self.url,
            "verify": ssl.create_default_context(cafile=folder / "ca.crt"),
            "headers": {"authorization": f"Bearer {token}"},
            "limits": httpx.Limits(max_keepalive_connections=0),
            "trust_env": False,
            "timeout": 60,
        }

    def start_etcd(self):
        peer = f"http://127.0.0.1:{free_port()}"
        self._run(
            "etcd",
            data_dir="etcd",
            listen_client_urls=self._etcd_url,
            advertise_client_urls=self._etcd_url,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )

    def start_api_server(self):
        self._run(
            "kube-apiserver",
            etcd_servers=self._etcd_url,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self.port,
            endpoint_reconciler_type="none",  # It would refuse a loopback address.
            tls_cert_file="server.pem",
            tls_private_key_file="server.pem",
            token_auth_file="users.csv",
            authorization_mode="RBAC",
            service_account_issuer=self.url,
            service_account_key_file="signing.key",
            service_account_signing_key_file="signing.key",
            service_cluster_ip_range="10.96.0.0/16",
        )
        deadline = time.monotonic() + _START_TIMEOUT_S
        with httpx.Client(**self.as_admin) as client:
            while time.monotonic() < deadline and all(
                each.poll() is None for each in self._processes.values()
            ):
                with suppress(httpx.TransportError):
                    if client.get("/readyz").status_code == 200:
                        return
                time.sleep(0.2)
        raise AssertionError("\n".join(log.read_text()[-2000:] for log in self.folder.glob("*.log")))

    def kill(self, *programs):
        for program in programs or list(self._processes):
            process = self._processes.pop(program)
            process.kill()
            process.wait()

    def helm(self, *arguments):
        # With its own kubeconfig, so that it can never reach the cluster of whoever runs the tests.
        environ = {"HOME": str(self.folder), "KUBECONFIG": os.devnull}
        done = subprocess.run([_PROGRAMS / "helm", *arguments], capture_output=True, text=True, env=environ)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def _run(self, program, **flags):
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with (self.folder / f"{program}.log").open("a") as log:
            self._processes[program] = subprocess.Popen(
                [_PROGRAMS / program, *arguments], cwd=self.folder, env={}, stdout=log, stderr=log
            )


class Namespace:
    """One test's namespace, as the cluster's administrator sees it."""

    def __init__(self, plane, client, name):
        self.plane, self.client, self.name = plane, client, name

    async def call(self, method, path, **options):
        reply = await self.client.request(method, path, **options)
        assert reply.is_success, reply.text
        assert "warning" not in reply.headers, reply.headers["warning"]
        return reply.json()

    async def open(self, **labels):
        metadata = {"name": self.name, "labels": labels}
        await self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        await self.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})
        return self

    async def create(self, manifest, **query):
        version = manifest["apiVersion"]
        group = f"/apis/{version}" if "/" in version else f"/api/{version}"
        resources = (await self.call("GET", group))["resources"]
        resource = next(
            each for each in resources if each["kind"] == manifest["kind"] and "/" not in each["name"]
        )
        scope = f"/namespaces/{manifest['metadata'].get('namespace', self.name)}" * resource["namespaced"]
        query["fieldValidation"] = "Strict"
        return await self.call("POST", f"{group}{scope}/{resource['name']}", json=manifest, params=query)

    async def render(self, values):
        """The chart's manifests, once they have passed `helm lint --strict`."""
        path = self.plane.folder / f"{self.name}.yaml"
        path.write_text(yaml.safe_dump(values))
        options = (CHART, "--namespace", self.name, "--values", path)
        await asyncio.to_thread(self.plane.helm, "lint", "--strict", *options)
        text = await asyncio.to_thread(self.plane.helm, "template", "kvrouter", *options)
        return [each for each in yaml.safe_load_all(text) if each]

    async def run_pod(self, pod):
        # Only a pod that has a node is deleted gracefully.
        created = await self.create(pod | {"spec": pod["spec"] | {"nodeName": "node"}})
        await self.set_status(pod["metadata"]["name"], pod["status"])
        return created["metadata"]["uid"]

    async def set_status(self, name, status):
        addresses = [{"ip": status["podIP"]}] if status["podIP"] else None
        await self.patch_pod(f"{name}/status", {"status": status | {"podIPs": addresses}})

    async def patch_pod(self, name, patch):
        headers = {"content-type": "application/merge-patch+json"}
        await self.call("PATCH", self.path(f"pods/{name}"), json=patch, headers=headers)

    async def delete_pod(self, name, grace_s=0):
        await self.call("DELETE", self.path(f"pods/{name}"), params={"gracePeriodSeconds": grace_s})

    async def token(self, account, secret):
        """A token that is valid for as long as a new Secret of this name exists."""
        holder = {"apiVersion": "v1", "kind": "Secret"}
        await self.create(holder | {"metadata": {"name": secret}})
        request = {"spec": {"boundObjectRef": holder | {"name": secret}}}
        issued = await self.call("POST", self.path(f"serviceaccounts/{account}/token"), json=request)
        return issued["status"]["token"]

    def path(self, rest):
        return f"/api/v1/namespaces/{self.name}/{rest}"
