"""Every setting of `kvrouter serve`. A field here is at once a flag, a variable and a YAML key."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from kvrouter.events.sockets import DEFAULT_FRAME_BYTES
from kvrouter.router.config import values
from kvrouter.router.config.aliases import AliasTable
from kvrouter.router.config.plugins import POLICY_PACKAGE, module_names, module_of
from kvrouter.router.config.tenants import Tenant
from kvrouter.router.config.worker_spec import Role, WorkerSpec
from kvrouter.router.config.yaml_file import RawValue
from kvrouter.router.protocol.body import DEFAULT_DEPTH
from kvrouter.state.redis.address import RedisAddress

ANY_MODEL = "*"


def _setting(default: object, parse: Callable[[str], object], metavar: str, about: str) -> Any:
    """A field with its parser and help text. `repr=False` marks a secret."""
    metadata = {"parse": parse, "metavar": metavar, "about": about, "repeats": default == ()}
    return field(default=default, metadata=metadata, repr=parse is not values.secret)


@dataclass(frozen=True)
class Origin:
    """The config file as it was read, and what is needed to read it again."""

    path: Path
    content: bytes
    overrides: dict[str, RawValue]
    """Flags and variables, which take precedence over the file."""
    environ: dict[str, str] = field(repr=False)
    """For expanding `${NAME}` in the file."""
    lists_workers: bool
    """Whether the file has a list of workers, even an empty one."""


@dataclass(frozen=True)
class Settings:
    workers: tuple[WorkerSpec, ...] = ()
    tokenizers: dict[str, str] = field(default_factory=dict)
    """A name or path for each model. ANY_MODEL stands for those not listed."""
    tenants: tuple[Tenant, ...] | None = None
    """None if the file has no such list. An empty one admits only `api_key`."""
    aliases: AliasTable = field(default_factory=dict)
    origin: Origin | None = field(default=None, repr=False, compare=False)

    host: str = _setting("127.0.0.1", values.host, "HOST", "Address to listen on.")
    port: int = _setting(8080, values.port, "PORT", "Port to listen on; 0 picks a free one.")
    admin_port: int | None = _setting(
        None, values.port, "PORT", "Serve the admin API, its docs and metrics on this port instead."
    )
    tls_cert: str | None = _setting(
        None, str, "FILE", "Serve HTTPS, with this certificate chain in PEM form."
    )
    tls_key: str | None = _setting(None, str, "FILE", "Its private key, unless that is in the same file.")
    cors_origin: tuple[str, ...] = _setting(
        (), values.origins, "ORIGIN", "Web pages of this origin may call the clients' routes. It may repeat."
    )
    processes: int = _setting(
        1, values.count, "N", "Serve from this many processes, one for each core. More than 1 needs Redis."
    )
    redis: RedisAddress | None = _setting(  # noqa: RUF009 - it makes a field
        None, RedisAddress.parse, "URL", "Keep the index in this Redis, and share load with other replicas."
    )
    fleet: str = _setting("default", values.name, "NAME", "Replicas of one fleet share its state in Redis.")
    prefill_selector: str | None = _setting(
        None, values.label_selector, "LABELS", "Kubernetes pods with these labels are prefill workers."
    )
    decode_selector: str | None = _setting(
        None, values.label_selector, "LABELS", "Pods with these labels are decode workers."
    )
    worker_selector: str | None = _setting(
        None, values.label_selector, "LABELS", "Pods with these labels are unsplit workers."
    )
    inference_pool: str | None = _setting(
        None, values.object_name, "NAME", "The pods of this Gateway API InferencePool are workers."
    )
    namespace: str | None = _setting(
        None, values.namespace, "NAME", "Where those pods are, if not in the router's own namespace."
    )
    kubeconfig: str | None = _setting(None, str, "FILE", "Use this instead of the pod's service account.")
    relist_interval: float = _setting(60.0, values.seconds, "SECONDS", "Time between full lists of the pods.")
    policy: str = _setting(
        "kv_aware",
        module_of(POLICY_PACKAGE),
        "NAME",
        f"How to place requests: {', '.join(module_names(POLICY_PACKAGE))}.",
    )
    ttft_target: float = _setting(5.0, values.seconds, "SECONDS", "Time to first token to aim for.")
    gap_target: float = _setting(
        0.05, values.seconds, "SECONDS", "Mean time between a reply's tokens to size the fleet for."
    )
    shed: bool = _setting(
        False, values.switch, "[true|false]", "Answer 429 when the TTFT target cannot be met."
    )
    bypass: str = _setting(
        "auto",
        values.one_of("auto", "never"),
        "auto|never",
        "With auto, a decode worker serves a request alone when that is cheaper.",
    )
    working_set: str = _setting(
        "auto",
        values.one_of("auto", "never"),
        "auto|never",
        "With auto, conversations take turns when they do not all fit in the caches.",
    )
    resume: str = _setting(
        "auto",
        values.one_of("auto", "never"),
        "auto|never",
        "With auto, a stream whose worker fails is continued on another.",
    )
    response_store: str = _setting(
        "memory",
        values.one_of("memory", "redis", "none"),
        "memory|redis|none",
        "Where the Responses API keeps prompts and replies. With redis, every replica finds them.",
    )
    response_ttl: float = _setting(86_400.0, values.seconds, "SECONDS", "Lifetime of a stored response.")
    response_store_bytes: int = _setting(256 * 2**20, values.size, "BYTES", "Room for all stored responses.")
    api_key: str | None = _setting(None, values.secret, "KEY", "Bearer token that clients must send.")
    admin_key: str | None = _setting(None, values.secret, "KEY", "Bearer token for the admin API.")
    worker_key: str | None = _setting(None, values.secret, "KEY", "Bearer token that we send to workers.")
    probe_interval: float = _setting(1.0, values.seconds, "SECONDS", "Time between checks of each worker.")
    request_timeout: float = _setting(3600.0, values.seconds, "SECONDS", "Time limit for one request.")
    max_retries: int = _setting(3, values.count_or_zero, "N", "Further attempts at a request that failed.")
    hang_timeout: float = _setting(
        20.0,
        values.seconds,
        "SECONDS",
        "A rank with no progress for this long is hung, and its waiting requests move.",
    )
    stall_timeout: float = _setting(
        360.0,
        values.seconds,
        "SECONDS",
        "End a request if its rank, its stream or its client is stalled for this long.",
    )
    keep_alive_interval: float = _setting(
        25.0, values.seconds, "SECONDS", "A stream that has had nothing for this long gets an SSE comment."
    )
    lmcache_notify: str | None = _setting(
        None, values.listening_address, "tcp://HOST:PORT", "Receive LMCache's transfer notices here."
    )
    lmcache_timeout: float = _setting(5.0, values.seconds, "SECONDS", "Longest wait for LMCache's notices.")
    shutdown_delay: float = _setting(
        2.0, values.seconds_or_zero, "SECONDS", "How long new requests are still served after SIGTERM."
    )
    shutdown_grace: float = _setting(
        600.0, values.seconds_or_zero, "SECONDS", "Time that running requests then get to finish."
    )
    max_body_bytes: int = _setting(64 * 2**20, values.size, "BYTES", "Largest request body.")
    max_json_depth: int = _setting(DEFAULT_DEPTH, values.count, "N", "Deepest nesting in a request body.")
    upload_timeout: float = _setting(
        60.0, values.seconds, "SECONDS", "Time allowed for a request's headers, and for each MiB of its body."
    )
    max_open_requests: int = _setting(16_384, values.count, "N", "Most inference requests open at once.")
    max_open_bytes: int = _setting(2**30, values.size, "BYTES", "Most memory for all open requests' bodies.")
    max_event_bytes: int = _setting(DEFAULT_FRAME_BYTES, values.size, "BYTES", "Largest batch of KV events.")
    log_level: str = _setting(
        "info", values.one_of("debug", "info", "warning", "error"), "LEVEL", "debug, info, warning or error."
    )
    access_log: bool = _setting(True, values.switch, "[true|false]", "Log a line for each inference request.")

    @property
    def key_error(self) -> str | None:
        return next((error for tenant in self.tenants or () for error in tenant.key_errors), None)

    @property
    def selectors(self) -> dict[Role, str]:
        return {role: selector for role in Role if (selector := getattr(self, f"{role}_selector"))}

    @property
    def discovers_pods(self) -> bool:
        return bool(self.selectors or self.inference_pool)


SCALARS = {setting.name: setting for setting in fields(Settings) if setting.metadata}
"""The settings that are parsed from one text. The values of one that repeats are joined with spaces."""
