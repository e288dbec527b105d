"""The files that `--json` and `--html` name."""

import os
from collections.abc import Callable
from pathlib import Path

import click
from rich.console import Console

from kvrouter.router.cli.running import SettingsError

STANDARD_OUTPUT = Path("-")


def check_outputs(json_file: Path | None, html_file: Path | None) -> None:
    """Called before the run, so that a mistyped path does not lose its results."""
    if json_file and json_file == html_file:
        raise click.UsageError("--json and --html need different files")
    for flag, path in (("--json", json_file), ("--html", html_file)):
        if path and path != STANDARD_OUTPUT:
            if not os.path.isdir(path.parent):
                raise SettingsError(f"{flag}: there is no folder {path.parent}")
            if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
                raise SettingsError(f"{flag}: cannot write {path}")


def write_outputs(console: Console, *outputs: tuple[Path | None, Callable[[], bytes]]) -> None:
    for path, render in outputs:
        if path == STANDARD_OUTPUT:
            click.echo(render(), nl=False)
        elif path:
            try:
                path.write_bytes(render())
            except OSError as error:
                raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
            console.print(f"Wrote {path}", soft_wrap=True)
