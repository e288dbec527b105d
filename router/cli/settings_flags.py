"""The flags that `serve` and `doctor` share: one for each setting."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import click
import msgspec

from kvrouter.router.cli.running import as_settings_error
from kvrouter.router.config.load import load_settings
from kvrouter.router.config.settings import SCALARS, Settings

_ROLES = {"prefill": "A prefill worker.", "decode": "A decode worker.", "worker": "An unsplit worker."}


def settings_flags() -> list[click.Option]:
    """They have no defaults and parse nothing, since `load_settings` merges them with the other sources."""
    flags = [
        *(
            click.Option([f"--{role}"], metavar="SPEC", multiple=True, help=text)
            for role, text in _ROLES.items()
        ),
        click.Option(["--config"], metavar="FILE", help="A YAML file with any of these settings."),
        click.Option(["--tokenizer"], metavar="NAME_OR_PATH", help="Instead of the one that workers report."),
    ]
    for name, setting in SCALARS.items():
        default = "" if setting.default in (None, ()) else f" [default: {setting.default}]"
        flag, metavar = "--" + name.replace("_", "-"), setting.metadata["metavar"]
        # `--shed` alone means `--shed true`.
        switch: dict[str, Any] = {"is_flag": False, "flag_value": "true"} if setting.type is bool else {}
        about, repeats = setting.metadata["about"] + default, setting.metadata["repeats"]
        flags.append(click.Option([flag], metavar=metavar, help=about, multiple=repeats, **switch))
    return flags


def settings_from(flags: Mapping[str, Any]) -> Settings:
    with as_settings_error():
        return load_settings(flags, os.environ)


def describe(settings: Settings) -> bytes:
    """The settings as JSON, without any secret."""
    shown = {**asdict(settings), "redis": settings.redis and str(settings.redis)}
    del shown["origin"]  # It holds the config file's text, secrets included.
    for name, setting in SCALARS.items():
        if not setting.repr and shown[name]:
            shown[name] = "(set)"
    shown["workers"] = [
        {"id": spec.id, "url": spec.address.url}
        | {
            key: value
            for key, value in asdict(spec).items()
            if value not in (None, ()) and key not in ("address", "defined_in")
        }
        for spec in settings.workers
    ]
    for tenant in shown["tenants"] or ():  # A weak key could be found from its digest.
        tenant |= {"keys": f"({len(tenant['keys'])} set)", "key_files": list(map(str, tenant["key_files"]))}
        del tenant["key_errors"]
    return msgspec.json.format(msgspec.json.encode(shown))
