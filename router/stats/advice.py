"""What to do about a warning whose cause has nothing more exact to say."""

from kvrouter.router.stats.warnings import WorkerWarning

_ADVICE = {
    WorkerWarning.UNREACHABLE: (
        "start the engine or correct its URL, and it rejoins by itself, or drain it if it is meant to be off"
    ),
    WorkerWarning.UNHEALTHY: "read the engine's log, and restart it unless it is still loading",
    WorkerWarning.UNEXPECTED_REPLY: "check that the URL is that of the engine's own HTTP port",
    WorkerWarning.POD_NOT_READY: "kubectl describe pod says why",
    WorkerWarning.FAILING: "read the engine's log, or run kvrouter doctor",
    WorkerWarning.TRANSFERS_FAILING: "kvrouter doctor finds the stage that fails",
    WorkerWarning.OUT_OF_SOCKETS: "raise the router's limit on open files",
}


def with_advice(reason: WorkerWarning, message: str) -> str:
    """A warning reads 'finding; advice'."""
    return f"{message}; {_ADVICE[reason]}" if reason in _ADVICE and "; " not in message else message
