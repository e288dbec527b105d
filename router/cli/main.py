"""The entry point."""

import click

from router.cli.demo import demo
from router.cli.serve import serve
from router.cli.simulate import simulate
from router.cli.status import status


@click.group(
    commands=[demo, serve, simulate, status], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="kvrouter")
def main() -> None:
    """A KV-cache-aware front door for vLLM and SGLang fleets."""
