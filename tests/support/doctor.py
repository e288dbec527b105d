"""Runs doctor in this process, against simulated engines or SPECs."""

import asyncio

from kvrouter.router.cli.doctor import examine
from kvrouter.router.config.load import load_settings
from kvrouter.router.doctor.examination import Options


async def run_doctor(*engines, options=(), stop=None, **flags):
    """Flags are those of `serve`."""
    for engine in engines:
        flags[engine.config.role] = [
            *flags.get(engine.config.role, ()),
            f"{engine.spec},name={name_of(engine)}",
        ]
    return await examine(load_settings(flags, {}), Options(**dict(options)), stop or asyncio.Event(), None)


def name_of(engine):
    return f"{engine.config.role}-{engine.url.rpartition(':')[2]}"


def faults_of(report, *workers):
    """The checks of these workers that found something wrong, by (name, status)."""
    return {
        (check.name, check.status.value): check
        for check in report.checks
        if check.ran and check.status != "pass" and (not workers or check.worker in workers)
    }
