"""Enough of a Kubernetes API server to list and watch pods, over TLS. tests/kubernetes uses a real one."""

import copy
import json
import ssl
from datetime import UTC, datetime
from itertools import count

import trustme

from tests.support.pods import NAMESPACE, replace_file, write_kubeconfig
from tests.support.stub import STREAM_HEAD, chunk, reply

PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
AUTHORITY = trustme.CA()
_CERTIFICATE = AUTHORITY.issue_cert("127.0.0.1", "kubernetes.default")
_PODS_PER_PAGE = 2


class KubeStub:
    """Selectors are single `key=value` terms."""

    @classmethod
    async def start(cls, rig, folder):
        self = cls()
        self.pods, self.folder = {}, folder
        self.is_mute = False
        """Watches stay open, and say nothing."""
        self.answers = {}
        """Replies to give to every `list` or `watch`, in place of the true ones."""
        self._history, self._watches, self._births = [], [], count(1)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        _CERTIFICATE.configure_cert(self.tls)
        AUTHORITY.configure_trust(self.tls)
        self.tls.verify_mode = ssl.CERT_OPTIONAL
        self.server = await rig.stub(ssl=self.tls, routes={PODS: self._serve})
        AUTHORITY.cert_pem.write_to_path(folder / "ca.crt")
        self.rotate_token("first-secret")
        self.cluster = {"server": self.server.url, "certificate-authority": "ca.crt"}
        self.kubeconfig = write_kubeconfig(folder / "kubeconfig", self.cluster, {"tokenFile": "token"})
        return self

    def rotate_token(self, token):
        self.token = token
        replace_file(self.folder / "token", token + "\n")

    def create(self, pod):
        birth = next(self._births)
        born_at = datetime.fromtimestamp(birth, UTC).isoformat()
        pod["metadata"] |= {"namespace": NAMESPACE, "uid": f"uid-{birth}", "creationTimestamp": born_at}
        self._change(pod["metadata"]["name"], pod)
        return pod["metadata"]["uid"]

    def update(self, name, status=(), **metadata):
        pod = copy.deepcopy(self.pods[name])
        pod["metadata"] |= metadata
        pod["status"] |= status
        self._change(name, pod)

    def terminate(self, name):
        self.update(name, deletionTimestamp="2030-01-01T00:00:00Z")

    def delete(self, name):
        self._change(name, None)

    def end_watches(self, last_words=b""):
        watches, self._watches = self._watches, []
        for _, writer in watches:
            if not writer.is_closing():
                writer.write((last_words and chunk(last_words)) + chunk(b""))

    def expire_watches(self):
        event = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old"}}
        self.end_watches(json.dumps(event).encode() + b"\n")

    def _change(self, name, pod):
        self._history.append((self.pods.pop(name, None), pod))
        if pod:
            self.pods[name] = pod
        for selector, writer in self._watches:
            self._tell(selector, writer, *self._history[-1])

    def _tell(self, selector, writer, before, after):
        matched, matches = _matches(before, selector), _matches(after, selector)
        if (matched or matches) and not (self.is_mute or writer.is_closing()):
            kind = "DELETED" if not matches else "MODIFIED" if matched else "ADDED"
            line = json.dumps(
                {"type": kind, "object": after if matches else before}, ensure_ascii=False
            ).encode()
            writer.write(chunk(line[:50]) + chunk(line[50:] + b"\n"))

    async def _serve(self, call):
        verb, selector = "watch" if call.query.get("watch") else "list", call.query["labelSelector"]
        is_known = (
            call.writer.get_extra_info("peercert")
            or call.headers.get("authorization") == f"Bearer {self.token}"
        )
        if not is_known:
            return reply({"kind": "Status", "code": 401, "message": "Unauthorized"}, 401)
        if verb in self.answers:
            return self.answers[verb]
        if verb == "list":
            return reply(self._page(selector, call.query.get("continue", f"{len(self._history)}/0")))
        if "list" in self.answers:
            return STREAM_HEAD + chunk(b"")  # So that a watch that was on its way cannot outlast the trouble.
        call.writer.write(STREAM_HEAD)
        for change in self._history[int(call.query["resourceVersion"]) :]:
            self._tell(selector, call.writer, *change)
        self._watches.append((selector, call.writer))
        return None

    def _page(self, selector, position):
        """All pages show the pods as they were at the first."""
        version, start = map(int, position.split("/"))
        then = {(after or before)["metadata"]["name"]: after for before, after in self._history[:version]}
        pods, end = [pod for pod in then.values() if _matches(pod, selector)], start + _PODS_PER_PAGE
        metadata = {"resourceVersion": str(version)} | (
            {"continue": f"{version}/{end}"} if pods[end:] else {}
        )
        return {"kind": "PodList", "metadata": metadata, "items": pods[start:end]}


def _matches(pod, selector):
    return pod is not None and tuple(selector.split("=")) in pod["metadata"]["labels"].items()
