"""A fleet in virtual time that an autoscaler keeps at the size that the router advises."""

from collections import Counter
from dataclasses import replace

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling.booking import Booking
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.sizing.advisor import Advisor
from kvrouter.router.scheduling.sizing.model_sizing import INTERVAL_S
from kvrouter.router.virtual.replica import MODEL
from kvrouter.router.virtual.runner import Simulation
from kvrouter.router.workers.catalog import Catalog
from kvrouter.simulator.workloads.feed import Feed

START_UP_S = 60
_SPARE_WORKERS = 48
_FIELDS = {Role.PREFILL: "prefill", Role.DECODE: "decode", Role.WORKER: "unsplit"}


class Autoscaled(Simulation):
    """A new worker takes START_UP_S to come up, with an empty cache. The newest is removed first."""

    def __init__(self, fleet, stages, targets, seed, duration_s, shed=False):
        counts = {role: count for role, name in _FIELDS.items() if (count := getattr(fleet, name))}
        stock = replace(fleet, **{_FIELDS[role]: count + _SPARE_WORKERS for role, count in counts.items()})
        schedulers = [Scheduler("kv_aware", targets.ttft_s, bypass=True) for _ in range(fleet.replicas)]
        super().__init__(stock, schedulers, shed, Feed(stages, seed, duration_s), seed)
        self.advisors = {each: Advisor(each.scheduler, targets.gap_s) for each in self._replicas}
        self.history = []
        """After each update: the time, and each replica's advice."""
        self.sizes = []
        """After each change: the time, and the workers by role."""
        self._held = {each: set() for each in self._replicas}
        self._unused = {role: [each.id for each in self.workers if each.spec.role is role] for role in counts}
        self._up = {role: [] for role in counts}
        self._ordered = Counter(counts)
        self._duration_s = duration_s
        self._resize(counts)
        self.clock.at(INTERVAL_S, self._update)

    def submit(self, arrival, shape, replica, on_result):
        def resolve(result, request=None):
            self._held[replica].discard(request)
            if isinstance(result, ApiError):
                self.advisors[replica].turned_away(shape, replica.pool, self.clock.now)
            on_result(result)

        try:
            outcome = replica.dispatcher.submit(shape, lambda: replica.pool, self.clock.now)
        except ApiError as error:
            outcome = error
        if isinstance(outcome, Booking | ApiError):
            resolve(outcome)
        else:
            self._held[replica].add(outcome)
            outcome.on_result = lambda result: resolve(result, outcome)

    def _update(self):
        now = self.clock.now
        unserved = [advisor.unserved(self._held[each], now) for each, advisor in self.advisors.items()]
        for replica, advisor in self.advisors.items():
            list(advisor.update(unserved, replica.dispatcher.gate.census(now), False, now))
        self.history.append((now, advice := [each.models[MODEL].advice for each in self.advisors.values()]))
        wanted = Counter()
        for each in advice:
            wanted |= {role.role: role.desired_workers or 0 for role in each.roles}
        wanted = Counter({role: wanted[role] or count for role, count in self._ordered.items()})
        if wanted != self._ordered:
            self._ordered = wanted
            self._resize({role: min(len(up), wanted[role]) for role, up in self._up.items()})
            self.clock.at(now + START_UP_S, lambda: self._grow(wanted))
        if now + INTERVAL_S <= self._duration_s:
            self.clock.at(now + INTERVAL_S, self._update)

    def _grow(self, wanted):
        still_wanted = wanted & self._ordered
        self._resize({role: max(len(up), still_wanted[role]) for role, up in self._up.items()})

    def _resize(self, counts):
        for role, up in self._up.items():
            del up[counts[role] :]
            while len(up) < counts[role] and self._unused[role]:
                up.append(self._unused[role].pop(0))
        sizes = {role: len(up) for role, up in self._up.items()}
        if self.sizes and self.sizes[-1][1] == sizes:
            return
        self.sizes.append((self.clock.now, sizes))
        for replica, advisor in self.advisors.items():
            workers = [replica.ranks[name].worker for up in self._up.values() for name in up]
            replica.pool = Catalog(workers).pool(MODEL)
            replica.scheduler.follow_fleet(workers)
            replica.dispatcher.follow_fleet(self.clock.now)
            advisor.follow_fleet(workers, self.clock.now)
