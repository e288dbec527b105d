"""What a KV connector consists of, and how the modules of `connectors/` are found."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import NamedTuple

from kvrouter.router.config.plugins import CONNECTOR_PACKAGE, module_names
from kvrouter.router.config.worker_spec import WorkerSpec
from kvrouter.router.engines.connector_traits import ConnectorTraits
from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.leg import Leg
from kvrouter.router.handoff.salting import pass_salt_to_connector
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.salts import SALT_FIELD
from kvrouter.router.workers.worker import Worker


class LogFault(NamedTuple):
    """A line of an engine's log that explains a failure."""

    text: str
    stages: tuple[str, ...]
    """The checks of doctor that this fault makes fail."""
    fix: str


@dataclass(frozen=True, kw_only=True)
class Advice:
    """What doctor tells the operator to do, by what has gone wrong."""

    transfer_failed: str
    no_handoff_data: str = ""
    """Prefill answered, but left decode nothing to fetch."""
    decode_recomputed: str = ""
    """Decode answered, but computed the prompt again."""
    prefill_failed: str = ""
    """A likely cause, to try before reading the log."""
    setup_failed: str = ""
    """The connector failed before it sent the first leg."""
    port_closed: str = ""
    """Nothing listens on one of `listening_ports`."""
    log_faults: tuple[LogFault, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Connector(ConnectorTraits):
    run: Callable[[Exchange], Awaitable[Leg]]
    """Runs both legs and returns the one to relay to the client. If it raises, it has closed them all."""
    is_default: bool = False
    """Assumed for a worker of its engine whose SPEC and metrics name no connector."""
    has_lease: bool = False
    """Prefill frees the KV within seconds unless decode keeps renewing a lease on it."""
    carries: Callable[[Api, Worker], bool] = lambda api, worker: True
    """Whether this worker can hand off a request to /v1/responses or /v1/messages."""
    hands_off_several: bool = False
    """`run` takes a request with several prompts or samples, and gives each sequence a hand-off."""

    # The rest tells doctor how to check a hand-off.

    advice: Advice
    legs_are_concurrent: bool = False
    """Both legs are sent at once. Otherwise decode's follows prefill's reply."""
    sends_notices: bool = False
    """Prefill announces the end of a transfer to `Notices`, and returns no hand-off data."""
    moves_chunks: bool = False
    """It moves whole chunks of a size of its own, so the engines' block sizes do not matter."""
    needs_equal_block_sizes: bool = False
    """Otherwise the engine converts between block sizes, though only for some KV layouts."""
    listening_ports: Callable[[WorkerSpec], tuple[int, ...]] = lambda spec: ()
    """Ports of a worker that must accept connections before a hand-off is safe."""
    logged_hit: re.Pattern[str] | None = None
    """Finds the number of tokens that decode received, in its log line for a request."""


@cache
def all_connectors() -> dict[str, Connector]:
    """By name, in the order of a `ConnectorTable`."""
    found: dict[str, Connector] = {
        name: import_module(f"{CONNECTOR_PACKAGE}.{name}").CONNECTOR
        for name in module_names(CONNECTOR_PACKAGE)
    }
    return dict(sorted(found.items(), key=lambda item: (not item[1].is_default, item[1].may_be_cache_tier)))


def connector_of(worker: Worker) -> Connector:
    """A worker that has none, such as one that was never probed, is taken to run the first default."""
    connectors = all_connectors()
    return connectors[worker.connector or next(iter(connectors))]


def run_legs(exchange: Exchange) -> Awaitable[Leg]:
    """Send the request to its one rank, or through its pair. The caller must close the leg that it gets."""
    if SALT_FIELD in exchange.request.body:
        pass_salt_to_connector(exchange.request.body, exchange.prefill.worker, exchange.decode.worker)
    if exchange.booking.is_whole:
        return exchange.send(exchange.decode, exchange.whole_payload())
    return connector_of(exchange.prefill.worker).run(exchange)
