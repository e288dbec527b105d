"""One finding of doctor. The fields of `Check` are public, through --json."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from kvrouter.router.workers.worker import Rank, Worker

STAGES = (
    "workers",
    "redis",
    "reachable",
    "model",
    "connector",
    "tokenizer",
    "event_socket",
    "replay",
    "block_size",
    "request",
    "prefill",
    "handoff",
    "notice",
    "decode",
    "transfer",
    "events",
    "cache",
    "router",
    "logs",
    "deadline",
)


class Status(StrEnum):
    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"


@dataclass(frozen=True)
class Check:
    name: str
    worker: str
    """Empty if it is about the whole fleet."""
    status: Status
    detail: str
    fix: str = ""
    rank: int | None = None
    peer: str | None = None
    """The other worker of a hand-off."""
    ran: bool = True


class CheckStage:
    """Builds the `Check` of one stage, for one worker or rank or for the fleet."""

    def __init__(self, name: str, subject: Rank | Worker | None = None, peer: Rank | None = None) -> None:
        worker = subject.worker if isinstance(subject, Rank) else subject
        self._name = name
        self._worker = worker.id if worker else ""
        self._rank = subject.number if isinstance(subject, Rank) else None
        self._peer = peer.worker.id if peer else None

    def passed(self, detail: str) -> Check:
        return self._check(Status.PASS, detail, "")

    def warned(self, detail: str, fix: str) -> Check:
        return self._check(Status.WARN, detail, fix)

    def failed(self, detail: str, fix: str) -> Check:
        return self._check(Status.FAIL, detail, fix)

    def skipped(self, why: str, fix: str = "") -> Check:
        """Give no `fix` if another check reports the cause."""
        return self._check(Status.WARN, f"not checked: {why}", fix, ran=False)

    def _check(self, status: Status, detail: str, fix: str, ran: bool = True) -> Check:
        return Check(self._name, self._worker, status, detail, fix, self._rank, self._peer, ran)


def finding_in(warning: str) -> str:
    """The router's warnings read 'finding; advice'. This is the finding."""
    return warning.rpartition("; ")[0] or warning


def advice_in(warning: str) -> str:
    """A warning's advice as a sentence, or empty if it has none."""
    finding, _, advice = warning.rpartition("; ")
    return finding and f"{advice[:1].upper()}{advice[1:]}."


def merged(checks: Iterable[Check], worker_ids: list[str]) -> list[Check]:
    """Sort the checks. Of a rank tested in several pairs, keep every fault, or else one check per stage."""
    alike: dict[tuple[str, str, int | None], list[Check]] = {}
    for check in dict.fromkeys(checks):
        alike.setdefault((check.worker, check.name, check.rank), []).append(check)
    kept: list[Check] = []
    for same in alike.values():
        ran = [check for check in same if check.ran]
        faults = [check for check in ran if check.status is not Status.PASS]
        if same[0].name in ("transfer", "logs"):
            kept += ran or same
        else:
            kept += faults or ran[:1] or [max(same, key=lambda check: bool(check.fix))]
    place = {worker_id: position for position, worker_id in enumerate(worker_ids)}
    return sorted(
        kept, key=lambda each: (place.get(each.worker, -1), STAGES.index(each.name), each.rank or 0)
    )
