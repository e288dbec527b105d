"""Every setting of `kvrouter serve`. A field here is at once a flag, a variable and a YAML key."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from router.config import values
from router.config.worker_spec import WorkerSpec
from router.scheduling.policies import POLICIES
from state.redis.address import RedisAddress

ANY_MODEL = "*"


def _setting(default: object, parse: Callable[[str], object], metavar: str, about: str) -> Any:
    metadata = {"parse": parse, "metavar": metavar, "about": about}
    return field(default=default, metadata=metadata, repr=parse is not values.secret)


@dataclass(frozen=True)
class Settings:
    workers: tuple[WorkerSpec, ...] = ()
    tokenizers: dict[str, str] = field(default_factory=dict)
    """A name or path for each model. ANY_MODEL stands for those not listed."""

    host: str = _setting("127.0.0.1", values.host, "HOST", "Address to listen on.")
    port: int = _setting(8080, values.port, "PORT", "Port to listen on; 0 picks a free one.")
    admin_port: int | None = _setting(
        None, values.port, "PORT", "Serve the admin API, its docs and metrics on this port instead."
    )
    redis: RedisAddress | None = _setting(  # noqa: RUF009 - it makes a field
        None, RedisAddress.parse, "URL", "Keep the index in this Redis, and share load with other replicas."
    )
    fleet: str = _setting("default", values.name, "NAME", "Replicas of one fleet share its state in Redis.")
    policy: str = _setting(
        "kv_aware", values.one_of(*POLICIES), "NAME", f"How to place requests: {', '.join(POLICIES)}."
    )
    ttft_target: float = _setting(5.0, values.seconds, "SECONDS", "Time to first token to aim for.")
    api_key: str | None = _setting(None, values.secret, "KEY", "Bearer token that clients must send.")
    admin_key: str | None = _setting(None, values.secret, "KEY", "Bearer token for the admin API.")
    worker_key: str | None = _setting(None, values.secret, "KEY", "Bearer token that we send to workers.")
    probe_interval: float = _setting(1.0, values.seconds, "SECONDS", "Time between checks of each worker.")
    request_timeout: float = _setting(3600.0, values.seconds, "SECONDS", "Longest life of one request.")
    max_body_bytes: int = _setting(64 * 2**20, values.count, "BYTES", "Largest request body.")
    log_level: str = _setting(
        "info", values.one_of("debug", "info", "warning", "error"), "LEVEL", "debug, info, warning or error."
    )


SCALARS = {setting.name: setting for setting in fields(Settings) if setting.metadata}
