"""Where the API server is, and how we prove who we are. It reads files, so run it in a thread."""

import base64
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import msgspec
import yaml
from msgspec import Struct

from kvrouter.router.config import values
from kvrouter.router.discovery.status import SourceError
from kvrouter.router.http.address import Address, bracketed

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_UNSUPPORTED = ("exec", "auth-provider", "username", "as", "proxy-url")


@dataclass(frozen=True)
class Credentials:
    server: str
    namespace: str
    tls: ssl.SSLContext
    token: str | None = field(repr=False)
    server_name: str | None = None
    """The name in the server's certificate, if it is not the host's."""


class _Context(Struct):
    cluster: str
    user: str = ""
    namespace: str = ""


class _Cluster(Struct, rename="kebab"):
    server: str
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None


class _User(Struct, rename="kebab"):
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""


class _Kubeconfig(Struct, rename="kebab"):
    current_context: str
    contexts: list[dict[str, Any]]
    clusters: list[dict[str, Any]]
    users: list[dict[str, Any]] | None = None


def read_credentials(kubeconfig: str | None) -> Credentials:
    try:
        return _from_kubeconfig(Path(kubeconfig).expanduser()) if kubeconfig else _from_service_account()
    except ssl.SSLError as error:
        cause = f"a certificate or its key cannot be used ({error.reason or 'not PEM'})"
    except OSError as error:
        cause = f"cannot read {error.filename}: {error.strerror}"
    except yaml.YAMLError:
        cause = "it is not valid YAML"  # The library's own message quotes the line, which may hold a token.
    except ValueError as error:
        cause = str(error)
    source = f"kubeconfig {kubeconfig}" if kubeconfig else "the pod's service account"
    raise SourceError("bad_credentials", f"{source}: {cause}")


def _from_service_account() -> Credentials:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not (host and port):
        raise ValueError("this is not a Kubernetes pod, so a selector needs --kubeconfig")
    token, namespace, authority = (
        (SERVICE_ACCOUNT / name).read_text() for name in ("token", "namespace", "ca.crt")
    )
    server = _server(f"https://{bracketed(host)}:{port}")
    return Credentials(server, values.namespace(namespace.strip()), _trusting(authority), _token(token))


def _from_kubeconfig(path: Path) -> Credentials:
    def content(data: str, file: str) -> str:
        return base64.b64decode(data).decode() if data else (path.parent / file).read_text() if file else ""

    config = msgspec.convert(yaml.safe_load(path.read_bytes()), _Kubeconfig)
    context = msgspec.convert(_entry(config.contexts, "context", config.current_context), _Context)
    cluster = msgspec.convert(_entry(config.clusters, "cluster", context.cluster), _Cluster)
    user = msgspec.convert(_entry(config.users or [], "user", context.user) if context.user else {}, _User)

    tls = _trusting(content(cluster.certificate_authority_data, cluster.certificate_authority))
    if cluster.insecure_skip_tls_verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if certificate := content(user.client_certificate_data, user.client_certificate):
        with NamedTemporaryFile("w") as chain:  # The ssl module takes a key only from a file.
            print(
                certificate, content(user.client_key_data, user.client_key), sep="\n", file=chain, flush=True
            )
            tls.load_cert_chain(chain.name, password="")  # With none, OpenSSL would ask the terminal.
    token = _token(content("", user.token_file) or user.token) if user.token or user.token_file else None
    server = _server(cluster.server)
    if token and not server.startswith("https:"):
        raise ValueError(f"a token is sent only over https, and the server is {server}")
    namespace = values.namespace(context.namespace or "default")
    return Credentials(server, namespace, tls, token, cluster.tls_server_name)


def _entry(entries: list[dict[str, Any]], kind: str, name: str) -> dict[str, Any]:
    found = next((each.get(kind) for each in entries if each.get("name") == name), None)
    if not isinstance(found, dict):
        raise ValueError(f"it has no {kind} '{name}'")
    if key := next(filter(found.get, _UNSUPPORTED), None):
        raise ValueError(
            f"'{key}' is not supported; use a token, a tokenFile or a client certificate, directly"
        )
    return found


def _server(url: str) -> str:
    try:
        return Address.parse(url if "://" in url else f"https://{url}").url
    except ValueError:
        raise ValueError("the server must be a URL, such as https://host:6443") from None


def _token(text: str) -> str:
    if not text.strip():
        raise ValueError("the token is empty")
    return values.secret(text.strip())


def _trusting(authority: str) -> ssl.SSLContext:
    # The default context of Python 3.13 refuses the certificates that older clusters made for themselves.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authority:
        tls.load_verify_locations(cadata=authority.encode("ascii", "ignore").decode())
    else:
        tls.load_default_certs()
    return tls
