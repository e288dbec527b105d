"""Follows each model's workers and traffic, and keeps its advice. It is handed its time and does no I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.scheduling.census import Census
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.sizing.hardware import ranks_of
from kvrouter.router.scheduling.sizing.model_sizing import ModelSizing
from kvrouter.router.scheduling.sizing.queueing import Targets
from kvrouter.router.scheduling.sizing.traffic import Unserved, prompt_id
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.worker import Worker

UnservedByModel = dict[str, list[Unserved]]


class Advisor:
    """Its owner must run `update` about every INTERVAL_S."""

    def __init__(self, scheduler: Scheduler, gap_target_s: float) -> None:
        self.targets = Targets(scheduler.ttft_target_s, gap_target_s)
        self.models: dict[str, ModelSizing] = {}
        """By base model."""
        self._scheduler = scheduler

    def follow_fleet(self, workers: Iterable[Worker], now: float) -> None:
        """Call when workers have come or gone."""
        by_model: defaultdict[str, dict[Role, list[Worker]]] = defaultdict(dict)
        for worker in workers:
            if worker.ranks:
                by_model[worker.facts.base_model].setdefault(worker.spec.role, []).append(worker)
        self.models = {
            name: self.models.get(name) or ModelSizing(name, own, self._scheduler, self.targets, now)
            for name, own in by_model.items()
        }
        for name, model in self.models.items():
            model.workers = by_model[name]
            for own in model.workers.values():
                for rank in ranks_of(own):
                    rank.state.load.meter = model.traffic

    def turned_away(self, shape: RequestShape, pool: ModelPool, now: float) -> None:
        """The request was shed, or its client left while it waited."""
        for worker in pool.members:
            if (prompt := shape.prompts.get(worker.facts.kind)) and worker.ranks:
                if model := self.models.get(worker.facts.base_model):
                    keys = prompt.keys(worker.ranks[0].state.index.block_size)
                    model.traffic.turned_away(prompt_id(keys, prompt.length), shape.arrived_at or now)
                return

    def unserved(self, held: Iterable[HeldRequest], now: float) -> UnservedByModel:
        """This replica's part of what no booking shows. Changes nothing."""
        waiting = defaultdict(list)
        for request in held:
            tokens = max([prompt.length for prompt in request.shape.prompts.values()], default=0)
            waiting[request.pool.members[0].facts.base_model].append(
                (tokens, request.shape.arrived_at or now)
            )
        return {name: model.traffic.unserved(waiting[name], now) for name, model in self.models.items()}

    def update(
        self, unserved: Sequence[UnservedByModel], censuses: Iterable[Census], is_store_down: bool, now: float
    ) -> Iterator[None]:
        """`unserved` has each replica's. Returns short steps, which the caller must iterate to the end."""
        by_model = {each.model: each for each in censuses}
        for name, model in list(self.models.items()):
            own = [each for replica in unserved for each in replica.get(name, ())]
            yield from model.update(own, by_model.get(name), is_store_down, now)
