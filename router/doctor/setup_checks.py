"""Checks of how each worker is set up. They decide whether it is safe to send it a request."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.doctor.checks import Check, CheckStage, advice_in, finding_in
from kvrouter.router.engines.prompts.chat import Json
from kvrouter.router.handoff.connector import connector_of
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.tokenize.errors import NoTokensError
from kvrouter.router.tokenize.model import PROBES, ModelTokenizer
from kvrouter.router.workers.model_pool import can_serve_whole, protocol_of
from kvrouter.router.workers.worker import Worker
from kvrouter.state.redis.address import RedisAddress
from kvrouter.state.redis.context import key_prefix
from kvrouter.state.redis.link import RedisLink, StoreError

DOWN_FIXES = {
    WorkerWarning.UNREACHABLE: (
        "Check the URL, that the engine has started, and that its --host is not loopback."
    ),
    WorkerWarning.UNAUTHORIZED: "Give the engine's --api-key as --worker-key.",
    WorkerWarning.UNHEALTHY: "The engine is still starting, or has lost its scheduler; see its log.",
    WorkerWarning.UNEXPECTED_REPLY: "Give the URL of the engine's own HTTP port.",
    WorkerWarning.NO_ROUTES: (
        "Give only the first node of a multi-node server as a worker, and the others as its nodes=."
    ),
    WorkerWarning.ASLEEP: "Wake it with POST /wake_up.",
    WorkerWarning.OUT_OF_SOCKETS: "Raise this shell's limit on open files (ulimit -n).",
}
_CONNECT_TIMEOUT_S = 3.0
_GIVE_TOKENIZER = "Give --tokenizer a folder with the engine's own tokenizer.json and chat template."


async def redis(address: RedisAddress, fleet: str) -> Check:
    stage, link = CheckStage("redis"), RedisLink(address, key_prefix(fleet))
    try:
        primaries = await link.check_servers()
    except StoreError as error:
        fix = "Check the host, port and password in --redis. Until then, each router works from memory."
        return stage.failed(f"{address}: {error}", fix)
    finally:
        await link.close()
    return stage.passed(f"{address} answers" + f", on each of its {primaries} primaries" * (primaries > 1))


def reachable(worker: Worker) -> Check:
    stage, url = CheckStage("reachable", worker), worker.spec.address.url
    if worker.healthy:
        return stage.passed(f"{url} is healthy")
    if WorkerWarning.NO_ROUTES in worker.warnings and worker.spec.pod_uid:
        fix = "That is to be expected of a pod that follows a multi-node server's first."
        return stage.warned(f"{url}: {finding_in(worker.warnings[WorkerWarning.NO_ROUTES])}", fix)
    for reason, finding in worker.warnings.items():
        if fix := DOWN_FIXES.get(reason, ""):
            return stage.failed(f"{url}: {finding_in(finding)}", fix)
    return stage.failed(f"{url} did not finish answering its probe", DOWN_FIXES[WorkerWarning.UNREACHABLE])


def model(worker: Worker, fleet: list[Worker], expected: str | None) -> Check:
    stage, facts = CheckStage("model", worker), worker.facts
    rename = "Start them on the same model, with the same --served-model-name."
    if not facts.models:
        fix = "Check that the URL is the engine's own, and that a proxy before it passes /v1/models."
        return stage.warned("it lists no models, so it is offered requests for any", fix)
    serves = f"it serves '{facts.base_model}'"
    if expected and expected not in (*facts.models, *facts.adapters):
        fix = "Check the URL, and the engine's model and --served-model-name."
        return stage.failed(f"{serves}, not '{expected}'", fix)
    peers = [each for each in _of_other_role(worker, fleet) if each.ranks]
    if peers and not expected and not any(_share_a_name(worker, each) for each in peers):
        names = sorted({f"'{each.facts.base_model}'" for each in peers})
        theirs = ", ".join(names[:3]) + (" and others" if names[3:] else "")
        return stage.failed(f"{serves}, but the {peers[0].spec.role} workers serve {theirs}", rename)
    for other in fleet:
        loads_another = facts.tokenizer and other.facts.tokenizer not in (None, facts.tokenizer)
        if loads_another and other.facts.base_model == facts.base_model:
            detail = f"{serves} from {facts.tokenizer}, but {other.id} serves it from {other.facts.tokenizer}"
            return stage.warned(detail, f"That is fine for copies of one model. If not: {rename}")
    return stage.passed(serves)


def _of_other_role(worker: Worker, fleet: list[Worker]) -> Iterator[Worker]:
    other_role = {Role.PREFILL: Role.DECODE, Role.DECODE: Role.PREFILL}.get(worker.spec.role)
    return (each for each in fleet if each.spec.role is other_role)


def _share_a_name(one: Worker, other: Worker) -> bool:
    names, others = one.facts.models, other.facts.models
    return not (names and others) or not set(names).isdisjoint(others)


async def spec_mismatch(worker: Worker) -> Check | None:
    """A failed check if the engine contradicts its SPEC, since a request could then crash or block it."""
    stage, spec = CheckStage("connector", worker), worker.spec
    if problem := worker.role_problem:
        return stage.failed(finding_in(problem), advice_in(problem))
    if problem := worker.connector_problem:
        fix = advice_in(problem) or "Correct connector= and the ports in its SPEC."
        return stage.failed(finding_in(problem), fix)
    connector = connector_of(worker)
    for port in connector.listening_ports(spec) if worker.can_pair else ():
        if not await accepts(spec.address.host, port):
            detail = f"nothing listens on its {connector.display_name} port {port}"
            return stage.failed(f"{detail}, and prefill could block on that", connector.advice.port_closed)
    return None


async def accepts(host: str, port: int) -> bool:
    with suppress(OSError):
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            _, writer = await asyncio.open_connection(host, port)
        writer.close()
        return True
    return False


def pairing(worker: Worker, fleet: list[Worker]) -> Check:
    stage, peers = CheckStage("connector", worker), list(_of_other_role(worker, fleet))
    if not peers:
        other_role = Role.DECODE if worker.spec.role is Role.PREFILL else Role.PREFILL
        judge = stage.warned if can_serve_whole(worker) else stage.failed
        fix = f"Add a --{other_role} worker, or run this one unsplit and give it as --worker."
        return judge(f"the fleet has no {other_role} worker to pair it with", fix)
    peers = [each for each in peers if each.ranks and _share_a_name(worker, each)]
    if not peers:
        return stage.skipped("no peer with its model answers")
    if not any(protocol_of(each) == protocol_of(worker) for each in peers):
        theirs = ", ".join(sorted({each.connector or "none" for each in peers}))
        fix = "Run one engine and connector on both sides, and give each the same connector= in its SPEC."
        return stage.failed(f"it is given as {worker.connector}, but its peers as {theirs}", fix)
    return stage.passed(f"it pairs over {worker.connector}")


async def tokenizer(worker: Worker, ours: ModelTokenizer) -> Check:
    """Compare our tokens with this worker's. The router itself compares with only one worker per model."""
    stage = CheckStage("tokenizer", worker)
    verdicts: dict[str, bool | None] = {}
    refusal = ""
    for probe in PROBES:
        shape = "chat" if "messages" in probe else "text"
        try:
            verdicts[shape] = await _agrees(ours, probe, worker)
        except NoTokensError as error:
            refusal = f"{shape} could not be compared ({error.reason.replace('_', ' ')})"
    if disagreeing := [shape for shape, agrees in verdicts.items() if agrees is False]:
        detail = f"'{ours.source}' disagrees with the engine on {' and '.join(disagreeing)}"
        return stage.failed(detail, _GIVE_TOKENIZER)
    if refusal:
        return stage.skipped(refusal, "Let the router reach the engine's /tokenize route.")
    if verdicts["text"] is None:
        why = finding_in(ours.warning or "the local tokenizer has not loaded yet")
        return stage.skipped(why, _GIVE_TOKENIZER)
    if verdicts["chat"] is None:
        detail = f"'{ours.source}' agrees on text, but has no chat template, so each chat asks a worker"
        return stage.warned(detail, _GIVE_TOKENIZER)
    return stage.passed(f"'{ours.source}' agrees with the engine on text and chat")


async def _agrees(ours: ModelTokenizer, probe: Json, worker: Worker) -> bool | None:
    with suppress(NoTokensError):  # An engine's first chat can take longer than the router waits.
        return await ours.agrees(probe, [worker])
    return await ours.agrees(probe, [worker])
