"""kvrouter status"""

import json
import time
from collections.abc import Iterator
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from kvrouter.router.cli.admin_client import fetch, printable


@click.command()
@click.option(
    "--url", envvar="KVROUTER_URL", default="http://127.0.0.1:8080", help="The router's admin port."
)
@click.option("--admin-key", envvar="KVROUTER_ADMIN_KEY", metavar="KEY", help="If the router has one.")
@click.option("--json", "as_json", is_flag=True, help="Print the admin API's reply as JSON.")
def status(url: str, admin_key: str | None, as_json: bool) -> None:
    """Show a running router's workers, their load and their warnings."""
    if (reply := fetch(url, admin_key, "workers", "workers")) is None:
        raise click.ClickException(f"{url} does not serve kvrouter's admin API; is there an --admin-port?")
    if as_json:
        click.echo(json.dumps(reply, separators=(",", ":")))  # This escapes all but printable ASCII.
        return
    fleet = printable(reply)
    # Names come from the workers, so they must not be read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240
    store = fleet["store"]
    console.print(_table(fleet["workers"], store["kind"] == "redis") if fleet["workers"] else "No workers.")
    console.print(f"policy {fleet['policy']}, store {store['kind']}")
    if store["kind"] == "redis":
        console.print("\n".join(_store_lines(store)), style=None if store["state"] == "ok" else "yellow")
    if "discovery" in fleet:  # An older router has none.
        for line, is_trouble in _discovery_lines(fleet["discovery"]):
            console.print(line, style="yellow" if is_trouble else None)
    for model in fleet.get("models", ()):  # Nor has it these.
        if model["state"] != "ready":
            console.print(_model_line(model), style="red" if model["state"] == "down" else "yellow")
    for worker in fleet["workers"]:
        for line in _worker_notes(worker):
            console.print(f"{worker['id']}: {line}")
        for warning in worker["warnings"]:
            console.print(f"{worker['id']}: {warning}", style="yellow")
    _show_sizing(fetch(url, admin_key, "sizing", "models"), console)


def _show_sizing(report: dict[str, Any] | None, console: Console) -> None:
    for advice in printable(report["models"]) if report else ():
        is_short = any((each["desired_workers"] or 0) > each["workers"] for each in advice["roles"])
        console.print(f"size of {advice['model']}: {advice['text']}", style="yellow" if is_short else None)


def _store_lines(store: dict[str, Any]) -> Iterator[str]:
    state = f"{store['state']} ({store['error']})" if store["error"] else store["state"]
    yield f"{store['address']}, fleet {store['fleet']}: {state}, lag {store['lag_seconds']:.2f} s"
    yield "replicas: " + ", ".join(
        name + " (this one)" * (name == store["replica"]) for name in store["replicas"]
    )
    if store["problems"]:
        yield "problems so far: " + ", ".join(f"{count} {name}" for name, count in store["problems"].items())
    for worker_id, reason in store["skipped_workers"].items():
        yield f"stored worker {worker_id} is skipped: {reason}"


def _discovery_lines(discovery: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    for each in discovery["sources"]:
        is_file = each["source"] == "config"
        place = each["target"] if is_file else f"{each['target']} in {discovery['namespace']}"
        found = f"{each['found']} {'worker' if is_file else 'pod'}{'s' * (each['found'] != 1)}"
        read = (
            f"{found}, {'read' if is_file else 'listed'} {_ago(each['last_read_at'])}"
            if each["reads"]
            else "never listed"
        )
        yield f"{each['source']} {place}: {each['state']}, {read}", each["state"] != "ok"
        if each["last_error"]:
            yield f"  last error, {_ago(each['last_error_at'])}: {each['last_error']}", each["state"] != "ok"
    for each in discovery["skipped_pods"]:
        yield f"pod {each['pod']} is skipped: {each['reason']}: {each['detail']}", True
    if discovery["needs_restart"]:
        yield f"changed in the file, and waiting for a restart: {', '.join(discovery['needs_restart'])}", True


def _model_line(model: dict[str, Any]) -> str:
    workers = ", ".join(f"{count} {kind}" for kind, count in model["workers"].items())
    models = " or ".join(model.get("alias_for", ()))
    lack = f"it is an alias, and no worker has {models}" if models else "its last worker has been removed"
    return f"model {model['name']} cannot be served: {workers or lack}"


def _worker_notes(worker: dict[str, Any]) -> Iterator[str]:
    if (deadline := worker.get("drain_deadline")) is not None:
        yield _deadline_line(deadline, worker["inflight_requests"])
    if note := worker.get("drain_note"):
        yield note
    if waiting := worker.get("waiting_blocks"):
        yield f"its KV memory is full, and requests wait for {waiting} more blocks"


def _deadline_line(deadline: float, running: int) -> str:
    if (left_s := deadline - time.time()) > 0:
        return f"its requests move to other workers in {left_s:.0f} s"
    return f"its drain deadline passed {_ago(deadline)}; requests that have not moved: {running}"


def _ago(moment: float) -> str:
    return f"{max(0, time.time() - moment):.0f} s ago"


def _lease_holders(worker: dict[str, Any]) -> str:
    holders = {rank["stored"] and rank["stored"]["lease_holder"] for rank in worker["ranks"]}
    return ", ".join(sorted(filter(None, holders))) or "-"


def _table(workers: list[dict[str, Any]], with_leases: bool) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("WORKER", "ROLE", "STATE", "ENGINE", "MODELS", "EVENTS"):
        table.add_column(title, overflow="fold")
    for title in ("CACHED", "ACTIVE", "IN FLIGHT"):
        table.add_column(title, justify="right")
    if with_leases:
        table.add_column("LEASE", overflow="fold")
    for worker in workers:
        linked = sum(rank["cache_source"] == "events" for rank in worker["ranks"])
        table.add_row(
            worker["id"],
            worker["role"],
            worker["state"] + ", stopped" * worker.get("is_stopped", False),
            worker["engine"] or "-",
            ", ".join(worker["models"]) or "-",
            f"{linked}/{len(worker['ranks'])}",
            *(str(worker[figure]) for figure in ("cached_blocks", "active_blocks", "inflight_requests")),
            *([_lease_holders(worker)] if with_leases else []),
        )
    return table
