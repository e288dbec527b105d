"""Loads a kubeconfig file with kubernetes-asyncio, which is slow to import: only --kubeconfig needs it."""

import asyncio
import logging
import time
from pathlib import Path
from typing import Any

import yaml
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import ConfigException
from kubernetes_asyncio.config.kube_config import KubeConfigLoader

_PLUGIN_TIMEOUT_S = 15.0
# Ignoring one of these would send requests as another user, or by another route, than the file says.
_UNSUPPORTED = ("as", "proxy-url", "username", "auth-provider")

# The library logs every failure that it also raises. Discovery logs each distinct one once.
logging.getLogger("kubernetes_asyncio.config").setLevel(logging.CRITICAL)


class _PluginLoop(asyncio.SelectorEventLoop):
    """Kills an exec plug-in that hangs. The library has no time limit, and cancelling it kills nothing."""

    async def subprocess_exec(self, *args: Any, **kwargs: Any) -> Any:
        transport, protocol = await super().subprocess_exec(*args, **kwargs)
        self.call_later(_PLUGIN_TIMEOUT_S, transport.close)
        return transport, protocol


class Kubeconfig:
    """The current context of one version of the file. It keeps a plug-in's token until that expires."""

    def __init__(self, content: bytes, folder: Path, run_plugin: bool) -> None:
        try:
            document = yaml.safe_load(content)
        except yaml.YAMLError:
            # The library's message quotes the line, which may hold a token.
            raise ValueError("it is not valid YAML") from None
        try:
            context = _entry(document, "context", document.get("current-context"))
            cluster = _entry(document, "cluster", context.get("cluster"))
            if not (server := cluster.get("server")):
                raise ValueError("its cluster has no server")
            if "://" not in server:
                cluster["server"] = f"https://{server}"  # Otherwise the library skips the certificates.
            user = _entry(document, "user", context["user"]) if context.get("user") else {}
            if not run_plugin:
                user.pop("exec", None)
            self._loader = KubeConfigLoader(document, config_base_path=str(folder))
        except (ConfigException, AttributeError, TypeError) as error:
            raise ValueError(f"it is not a kubeconfig: {error}") from None
        self.namespace = str(context.get("namespace") or "default")
        self._needs_credentials = any(map(user.get, ("token", "tokenFile", "exec")))

    def load(self) -> Configuration:
        """Reads the files that the context names, and may run its plug-in. Call it in a thread."""
        loaded, started_at = Configuration(), time.monotonic()
        try:
            # The library's coroutine reads files, so it gets an event loop of its own.
            with asyncio.Runner(loop_factory=_PluginLoop) as runner:
                runner.run(self._loader.load_and_set(loaded))
        except (ConfigException, AttributeError, TypeError) as error:
            if time.monotonic() - started_at >= _PLUGIN_TIMEOUT_S:
                raise ValueError(f"its exec plug-in did not finish within {_PLUGIN_TIMEOUT_S:g} s") from None
            raise ValueError(str(error)) from None
        if self._needs_credentials and not (loaded.api_key or loaded.cert_file):
            raise ValueError("the token is empty")
        return loaded


def _entry(document: dict[str, Any], kind: str, name: object) -> dict[str, Any]:
    """The library would take a missing user for an anonymous one, and ignores keys that it does not know."""
    found = next(
        (each.get(kind) for each in document.get(f"{kind}s") or () if each.get("name") == name), None
    )
    if not isinstance(found, dict):
        raise ValueError(f"it has no {kind} '{name}'" if name else f"it names no current {kind}")
    if key := next(filter(found.get, _UNSUPPORTED), None):
        raise ValueError(f"'{key}' is not supported; use a token, a client certificate or an exec plug-in")
    return found
