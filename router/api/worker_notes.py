"""What only one process knows of a worker, from its own requests. The admin API adds up those of all."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrouter.router.api.views import WorkerView
from kvrouter.router.health.fleet import Fleet
from kvrouter.state.questions import Questions

_TOPIC = "workers"


@dataclass
class _Notes:
    routed_requests: dict[int, int]
    """By rank."""
    warnings: dict[str, str]


def answer_other_processes(questions: Questions, fleet: Fleet) -> None:
    async def answer(only_id: str) -> dict[str, _Notes]:
        return {
            worker.id: _Notes(
                {rank.number: rank.routed_requests for rank in worker.ranks},
                {reason.value: message for reason, message in worker.alarms.items()},
            )
            for worker in fleet.workers
            if only_id in ("", worker.id)
        }

    questions.answerers[_TOPIC] = answer


async def add_other_processes(questions: Questions, views: Sequence[WorkerView], only_id: str = "") -> None:
    answers = await questions.ask_processes(_TOPIC, only_id, dict[str, _Notes])
    for by_worker in answers.by_replica.values():
        for view in views:
            if notes := by_worker.get(view.id):
                for rank in view.ranks:
                    rank.routed_requests += notes.routed_requests.get(rank.rank, 0)
                shown = {each.partition(":")[0] for each in view.warnings}
                view.warnings += [
                    f"{why}: {text}" for why, text in notes.warnings.items() if why not in shown
                ]
