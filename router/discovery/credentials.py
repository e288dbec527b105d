"""The Kubernetes API server's address and our credentials for it, from a service account or a kubeconfig."""

import os
import ssl
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from kvrouter.router.config import values
from kvrouter.router.discovery.status import ErrorReason, SourceError
from kvrouter.router.http.address import Address, bracketed

if TYPE_CHECKING:
    from kvrouter.router.discovery.kubeconfig import Kubeconfig

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class Credentials:
    server: str
    namespace: str
    tls: ssl.SSLContext
    token: str | None = field(repr=False)
    server_name: str | None = None
    """The name in the server's certificate, if it differs from the host."""


class CredentialSource:
    """Reads the files again on every call, so that a rotated token or CA takes effect."""

    def __init__(self, kubeconfig: str | None, run_plugin: bool = True) -> None:
        self._path = kubeconfig
        self._run_plugin = run_plugin
        self._parsed: tuple[bytes, Kubeconfig] | None = None
        self._lock = threading.Lock()  # The selectors share one run of the exec plug-in.

    def read(self) -> Credentials:
        """This blocks, so call it in a thread."""
        try:
            with self._lock:
                return self._from_kubeconfig(Path(self._path)) if self._path else _from_service_account()
        except ssl.SSLError as error:
            cause = f"a certificate or its key cannot be used ({error.reason or 'not PEM'})"
        except OSError as error:
            cause = f"cannot read {error.filename}: {error.strerror}"
        except ValueError as error:
            cause = str(error)
        source = f"kubeconfig {self._path}" if self._path else "the pod's service account"
        raise SourceError(ErrorReason.BAD_CREDENTIALS, f"{source}: {cause}")

    def forget_token(self) -> None:
        """Makes the next read run the exec plug-in again, even if its last token has not expired."""
        self._parsed = None

    def _from_kubeconfig(self, path: Path) -> Credentials:
        from kvrouter.router.discovery.kubeconfig import Kubeconfig

        path, parsed = path.expanduser(), self._parsed
        content = path.read_bytes()
        if parsed is None or parsed[0] != content:
            self._parsed = parsed = content, Kubeconfig(content, path.parent, self._run_plugin)
        _, kubeconfig = parsed
        loaded = kubeconfig.load()

        tls = _tls_context(loaded.ssl_ca_cert)
        if not loaded.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if loaded.cert_file:
            # Without a password, OpenSSL would prompt on the terminal for that of an encrypted key.
            tls.load_cert_chain(loaded.cert_file, loaded.key_file, password="")
        server, bearer = _server_url(loaded.host or ""), loaded.api_key.get("BearerToken")
        token = _token(bearer.removeprefix("Bearer ")) if bearer else None
        if token and not server.startswith("https:"):
            raise ValueError(f"a token is sent only over https, and the server is {server}")
        return Credentials(server, values.namespace(kubeconfig.namespace), tls, token, loaded.tls_server_name)


def _from_service_account() -> Credentials:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not (host and port):
        raise ValueError("this is not a Kubernetes pod, so a selector or a pool needs --kubeconfig")
    token, namespace = ((SERVICE_ACCOUNT / name).read_text() for name in ("token", "namespace"))
    server, tls = _server_url(f"https://{bracketed(host)}:{port}"), _tls_context(SERVICE_ACCOUNT / "ca.crt")
    return Credentials(server, values.namespace(namespace.strip()), tls, _token(token))


def _server_url(url: str) -> str:
    try:
        return Address.parse(url).url
    except ValueError:
        raise ValueError("the server must be a URL, such as https://host:6443") from None


def _token(text: str) -> str:
    if not text.strip():
        raise ValueError("the token is empty")
    return values.secret(text.strip())


def _tls_context(ca_file: Path | str | None) -> ssl.SSLContext:
    # Python 3.13's default context refuses the self-signed certificates of older clusters.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_file:
        tls.load_verify_locations(cadata=Path(ca_file).read_text("ascii", "ignore"))
    else:
        tls.load_default_certs()
    return tls
