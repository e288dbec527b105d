"""Installs the chart into a real API server, and runs the pods of its Deployments as processes."""

import asyncio
import base64
import re
from contextlib import suppress

import httpx
import yaml

from tests.deploy.containers import Container
from tests.kubernetes.cluster import CHART
from tests.support.pods import pod_status, write_kubeconfig


class Release:
    def __init__(self, rig, folder, image, space):
        self.pods, self.hosts = {}, {}
        self._rig, self._folder, self._image, self._space = rig, folder, image, space
        self._templates = {}
        self._cluster = {
            "server": space.plane.url,
            "certificate-authority": str(space.plane.folder / "ca.crt"),
        }
        token = space.plane.as_admin["headers"]["authorization"].split()[1]
        self._as_admin = write_kubeconfig(folder / "admin", self._cluster, {"token": token}, space.name)

    async def helm(self, *arguments):
        flags = ("--kubeconfig", self._as_admin, "--namespace", self._space.name)
        return await asyncio.to_thread(self._space.plane.helm, *arguments, *flags)

    async def apply(self, values):
        (self._folder / "values.yaml").write_text(yaml.safe_dump(values))
        return await self.helm("upgrade", "--install", "kvrouter", CHART, "-f", self._folder / "values.yaml")

    async def secret(self, name="kvrouter-keys"):
        data = (await self._get(f"secrets/{name}"))["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    async def write_secret(self, name, **entries):
        await self._space.client.delete(self._space.path(f"secrets/{name}"))
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries}
        await self._space.create(secret)

    async def deployments(self):
        found = await self._space.call("GET", f"/apis/apps/v1/namespaces/{self._space.name}/deployments")
        return {each["metadata"]["name"]: each for each in found["items"]}

    async def schedule(self):
        """Gives each pod its address. A Service leads to its first pod."""
        services = (await self._get("services"))["items"]
        for name, deployment in (await self.deployments()).items():
            template = deployment["spec"]["template"]
            image = None if name.endswith("redis") else self._image
            for number in range(deployment["spec"]["replicas"]):
                pod = self.pods[f"{name}-{number}"] = Container(
                    self._rig.stack, self._folder, image, self.hosts
                )
                self._templates[f"{name}-{number}"] = template
                for service in services:
                    if service["spec"]["selector"].items() <= template["metadata"]["labels"].items():
                        self.hosts.setdefault(service["metadata"]["name"], pod.address)

    async def run(self):
        """Returns once every pod passes its probes."""
        if not self.pods:
            await self.schedule()
        await asyncio.gather(*(self._run_pod(name, template) for name, template in self._templates.items()))

    async def sync_files(self, *kinds):
        """Updates the volumes of these kinds, or all."""
        for name in self.pods:
            await self._mount(name, (await self._get(f"pods/{name}"))["spec"], *kinds)

    async def _get(self, path):
        return await self._space.call("GET", self._space.path(path))

    async def _run_pod(self, name, template):
        pod, spec = self.pods[name], template["spec"]
        [container] = spec["containers"]
        metadata, status = template["metadata"] | {"name": name}, pod_status(pod.address, ready=False)
        await self._space.run_pod(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}
        )
        await self._mount(name, spec)
        environ = {}
        for each in container["env"]:
            environ[each["name"]] = await self._value(each, pod, environ)
        if spec["automountServiceAccountToken"]:  # The token's usual place is not ours to write.
            user = {"token": await self._space.token(spec["serviceAccountName"], name)}
            write_kubeconfig(pod.root / "kubeconfig", self._cluster, user, self._space.name)
            environ["KVROUTER_KUBECONFIG"] = "kubeconfig"
        arguments = [*container.get("command", self._image.entrypoint), *container["args"]]
        await pod.start([_expanded(each, environ) for each in arguments], environ)
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
            if probe := container.get(kind):
                await pod.until(lambda probe=probe: _passes(pod, probe, ports))
        await self._space.set_status(name, pod_status(pod.address))

    async def _mount(self, name, spec, *kinds):
        folders = {each["name"]: each["mountPath"] for each in spec["containers"][0].get("volumeMounts", [])}
        for volume in spec.get("volumes", []):
            if kinds and volume.keys().isdisjoint(kinds):
                continue
            files = {}
            if source := volume.get("configMap"):
                files = (await self._get(f"configmaps/{source['name']}"))["data"]
            elif source := volume.get("secret"):
                files = await self.secret(source["secretName"])
            for file, text in files.items():
                self.pods[name].write(
                    f"{folders[volume['name']]}/{file}", text, is_verbatim="secret" in volume
                )

    async def _value(self, variable, pod, earlier):
        source = variable.get("valueFrom", {})
        if entry := source.get("secretKeyRef"):
            return (await self.secret(entry["name"]))[entry["key"]]
        if field := source.get("fieldRef"):
            return {"status.podIP": pod.address}[field["fieldPath"]]
        return _expanded(variable["value"], earlier)


def _expanded(text, environ):
    return re.sub(r"\$\((\w+)\)", lambda found: environ[found[1]], text)


async def _passes(pod, probe, ports):
    if "exec" in probe:
        return (await pod.execute(*probe["exec"]["command"]))[0] == 0
    with suppress(OSError, httpx.TransportError):
        if "tcpSocket" in probe:
            (await asyncio.open_connection(pod.address, ports[probe["tcpSocket"]["port"]]))[1].close()
            return True
        get = probe["httpGet"]
        url = pod.url(ports[get["port"]], get.get("scheme", "HTTP").lower())
        async with httpx.AsyncClient(verify=False, trust_env=False) as client:  # Nor does a kubelet check.
            return (await client.get(url + get["path"])).is_success
    return False
