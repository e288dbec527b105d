"""The program of each process that the supervisor starts. Its assignment comes on stdin."""

import asyncio
import gc
import logging
import os
import pickle
import shutil
import signal
import sys
import threading
from pathlib import Path


def main() -> None:
    # A service manager signals every process of a unit, and the supervisor says when to stop.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    gc.disable()  # As for any command's imports.
    import uvloop

    from kvrouter.router.app.process import Assignment, Process
    from kvrouter.router.cli.logs import configure_logs
    from kvrouter.router.cli.serve import serve_until, tune_process
    from kvrouter.router.config.values import ConfigError
    from kvrouter.router.stats.log_writer import stderr_writer

    assignment: Assignment = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_supervisor, args=(assignment.folder,), daemon=True).start()
    configure_logs(assignment.settings.log_level)
    stderr_writer().name_process(assignment.number)
    tune_process()
    gc.enable()
    try:
        uvloop.run(serve_until(asyncio.Event(), assignment.settings, Process(assignment)))
    except ConfigError as error:
        logging.getLogger("kvrouter").error("cannot start", extra={"cause": str(error)})
        sys.exit(2)


def _end_with_supervisor(folder: Path) -> None:
    """Its death closes our stdin. We end at once, as a router of one process would, and free the ports."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
