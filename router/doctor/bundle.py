"""Writes everything that a bug report needs into a tarball, with the same file names on every run."""

import io
import json
import platform
import re
import tarfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import IO, Any

from kvrouter.router.api.views import worker_view
from kvrouter.router.doctor.examination import Examination
from kvrouter.router.doctor.pair_runs import PairRun
from kvrouter.router.doctor.redaction import Redactor
from kvrouter.router.doctor.report import Report
from kvrouter.router.errors import ApiError
from kvrouter.router.protocol.body import DEFAULT_DEPTH, checks
from kvrouter.router.workers.worker import Rank
from kvrouter.state.index.changes import Stored

_FOLDER = "kvrouter-doctor"
_LIBRARIES = ("kvrouter", "httptools", "jinja2", "msgspec", "pyzmq", "redis", "tokenizers", "uvloop")

Files = dict[str, Any]
"""By name: a text, a JSON value, or for `.jsonl` a list of them."""


def gather(exam: Examination, config: Any) -> Files:
    """The files before redaction, so with their secrets."""
    legs = [(each.id, leg) for run in exam.runs for each in run.attempts for leg in each.legs]
    files: Files = {
        "config.json": config,
        "versions.json": _versions(exam),
        "workers.json": [asdict(worker_view(worker, exam.router.store)) for worker in exam.workers],
        "requests.jsonl": [
            {"id": name, **_location(leg.rank), "time": leg.sent_at, "body": _parsed(leg.body)}
            for name, leg in legs
        ],
        "replies.jsonl": [
            {
                "id": name,
                **_location(leg.rank),
                "seconds": leg.seconds,
                "status": leg.status,
                "error": leg.error,
            }
            | {"body": _parsed(leg.reply)}
            for name, leg in legs
        ],
        "events.jsonl": [event for run in exam.runs for event in _events(run)],
    }
    for when, readings in (("before", exam.before), ("after", exam.after)):
        for worker, counters in readings.items():
            files[f"workers/{_file_name(worker.id)}/metrics-{when}.txt"] = counters.text
    for (worker, path), document in exam.documents.items():
        files[f"workers/{_file_name(worker.id)}/{path.rpartition('/')[2]}.json"] = _parsed(document)
    for number, log in enumerate(exam.options.logs, 1):
        files[f"logs/{number}-{_file_name(log.worker or 'engine')}.log"] = log.text
    return files


def write(target: IO[bytes], files: Files, report: Report, redactor: Redactor) -> None:
    plain = report.as_text(width=110, verbose=True)
    texts = {name: _rendered(name, content, redactor) for name, content in files.items()}
    texts |= {"report.json": json.dumps(report.as_json(), indent=2) + "\n", "report.txt": plain}
    with tarfile.open(fileobj=target, mode="w:gz", compresslevel=6) as tarball:
        for name, text in sorted(texts.items()):
            data, entry = text.encode(errors="replace"), tarfile.TarInfo(f"{_FOLDER}/{name}")
            entry.size, entry.mtime = len(data), int(time.time())
            tarball.addfile(entry, io.BytesIO(data))


def _rendered(name: str, content: Any, redactor: Redactor) -> str:
    if name.endswith(".jsonl"):
        return "".join(json.dumps(redactor.json(line)) + "\n" for line in content)
    if name.endswith(".json"):
        return json.dumps(redactor.json(content), indent=2) + "\n"
    return redactor.log(content) if name.endswith(".log") else redactor.text(content)


def _file_name(worker_id: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", worker_id)


def _location(rank: Rank) -> dict[str, object]:
    return {"worker": rank.worker.id, "rank": rank.number}


def _parsed(body: bytes) -> Any:
    text = body.decode(errors="replace")
    # The redactor is recursive, so deeply nested JSON stays text.
    with suppress(ValueError, RecursionError, ApiError):
        list(checks(body, DEFAULT_DEPTH))
        return json.loads(text)
    return text


def _versions(exam: Examination) -> dict[str, Any]:
    versions: dict[str, Any] = {"python": platform.python_version(), "platform": platform.platform()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    engines = {each.id: f"{each.facts.kind} {each.facts.version}" for each in exam.workers if each.ranks}
    return versions | {"engines": engines}


def _events(run: PairRun) -> Iterator[dict[str, object]]:
    """Events also describe other people's prompts, so we keep no tokens, and only our own hashes."""
    for rank, changes in run.changes.items():
        ours = {key for each in run.attempts for key in each.prompt.positions(rank.state.index.block_size)}
        for change in changes:
            is_ours = isinstance(change, Stored) and not ours.isdisjoint(change.keys)
            hashes = getattr(change, "hashes", ())
            yield _location(rank) | {
                "event": type(change).__name__,
                "tier": getattr(change, "tier", None),
                "blocks": len(hashes),
                "block_size": rank.state.index.block_size,
                "is_orphan": isinstance(change, Stored) and not change.keys,
                "our_hashes": [f"{each:016x}" for each in hashes] if is_ours else None,
            }
