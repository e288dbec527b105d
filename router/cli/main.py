"""The entry point."""

import gc
from importlib import import_module

import click

_COMMANDS = ["bench", "demo", "doctor", "plan", "serve", "simulate", "status"]


class _LazyGroup(click.Group):
    """Imports only the command that runs, so that `status` does not wait for the server's libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        gc.disable()  # Imports make little garbage, and looking for it took a fifth of their time.
        try:
            command: click.Command = getattr(import_module(f"{__package__}.{cmd_name}"), cmd_name)
        finally:
            gc.freeze()
            gc.enable()
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kvrouter")
def main() -> None:
    """A KV-cache-aware front door for vLLM and SGLang fleets."""
