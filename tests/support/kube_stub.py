"""Enough of a Kubernetes API server to list and watch pods and pools, over TLS.

tests/kubernetes uses a real one.
"""

import copy
import json
import ssl
from datetime import UTC, datetime
from itertools import count

import trustme

from tests.support.pods import NAMESPACE, replace_file, write_kubeconfig
from tests.support.stub import STREAM_HEAD, chunk, reply

PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
POOLS = f"/apis/inference.networking.k8s.io/v1/namespaces/{NAMESPACE}/inferencepools"
AUTHORITY = trustme.CA()
_CERTIFICATE = AUTHORITY.issue_cert("127.0.0.1", "kubernetes.default")
_ITEMS_PER_PAGE = 2


class _Objects:
    """Those of one kind. A selector's terms are all `key=value`."""

    def __init__(self, kind, is_known):
        self.is_mute = False
        """Watches stay open, and say nothing."""
        self.answers = {}
        """Replies to give to every `list` or `watch`, in place of the true ones."""
        self._kind, self._is_known = kind, is_known
        self._by_name, self._history, self._watches, self._births = {}, [], [], count(1)

    def create(self, item):
        birth = next(self._births)
        born_at = datetime.fromtimestamp(birth, UTC).isoformat()
        item["metadata"] |= {"namespace": NAMESPACE, "uid": f"uid-{birth}", "creationTimestamp": born_at}
        self._change(item["metadata"]["name"], item)
        return item["metadata"]["uid"]

    def update(self, name, status=(), spec=(), **metadata):
        changed = copy.deepcopy(self._by_name[name])
        changed["metadata"] |= metadata
        changed["spec"] |= spec
        changed["status"] = changed.get("status", {}) | dict(status)
        self._change(name, changed)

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

    def _change(self, name, item):
        self._history.append((self._by_name.pop(name, None), item))
        if item:
            self._by_name[name] = item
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

    async def serve(self, call):
        verb = "watch" if call.query.get("watch") else "list"
        selector = call.query.get("labelSelector") or call.query["fieldSelector"]
        if not self._is_known(call):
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
        """All pages show the items as they were at the first."""
        version, start = map(int, position.split("/"))
        then = {(after or before)["metadata"]["name"]: after for before, after in self._history[:version]}
        items, end = [item for item in then.values() if _matches(item, selector)], start + _ITEMS_PER_PAGE
        metadata = {"resourceVersion": str(version)} | (
            {"continue": f"{version}/{end}"} if items[end:] else {}
        )
        return {"kind": f"{self._kind}List", "metadata": metadata, "items": items[start:end]}


class KubeStub(_Objects):
    """It holds the pods itself, and the InferencePools in `pools`."""

    @classmethod
    async def start(cls, rig, folder):
        def is_known(call):
            has_token = call.headers.get("authorization") == f"Bearer {self.token}"
            return has_token or call.writer.get_extra_info("peercert")

        self = cls("Pod", is_known)
        self.pools, self.folder = _Objects("InferencePool", is_known), folder
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        _CERTIFICATE.configure_cert(self.tls)
        AUTHORITY.configure_trust(self.tls)
        self.tls.verify_mode = ssl.CERT_OPTIONAL
        self.server = await rig.stub(ssl=self.tls, routes={PODS: self.serve, POOLS: self.pools.serve})
        AUTHORITY.cert_pem.write_to_path(folder / "ca.crt")
        self.rotate_token("first-secret")
        self.cluster = {"server": self.server.url, "certificate-authority": "ca.crt"}
        self.kubeconfig = write_kubeconfig(folder / "kubeconfig", self.cluster, {"tokenFile": "token"})
        return self

    def rotate_token(self, token):
        self.token = token
        replace_file(self.folder / "token", token + "\n")


def _matches(each, selector):
    if each is None:
        return False
    known = each["metadata"].get("labels", {}) | {"metadata.name": each["metadata"]["name"]}
    return all(tuple(term.split("=")) in known.items() for term in selector.split(","))
