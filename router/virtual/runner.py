"""A workload, run in virtual time through the router's own scheduler and index."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random

from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling.booking import Booking, RequestShape
from kvrouter.router.scheduling.candidates import Policy
from kvrouter.router.scheduling.conversations.hints import session_hash
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.virtual.clock import VirtualClock
from kvrouter.router.virtual.engine import VirtualEngine
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.legs import PackedPrompt, VirtualLeg, as_events, prompt_of
from kvrouter.router.virtual.replica import VirtualReplica
from kvrouter.router.workers.worker import Worker
from kvrouter.simulator.core.changes import Change
from kvrouter.simulator.core.tiers import storage_for
from kvrouter.simulator.loadgen.outcome import Outcome
from kvrouter.simulator.workloads.feed import Arrival, Feed
from kvrouter.simulator.workloads.stage import Stage

_TICK_S = 0.5


def run(
    policy: str | Policy,
    fleet: VirtualFleet,
    stages: Sequence[Stage],
    ttft_target_s: float,
    seed: int,
    shed: bool = False,
    on_progress: Callable[[Outcome], None] | None = None,
    duration_s: float | None = None,
    on_end: Callable[[list[Worker]], None] | None = None,
    bypass: bool | None = None,
) -> list[Outcome]:
    """The outcomes in order of arrival. `on_progress` is given each as its request ends.

    `on_end` is given the first replica's workers, with their indexes and cache ages. `bypass` is on by
    default for a policy given by name, as it is in the router, and off for a rule from elsewhere.
    """
    bypass = isinstance(policy, str) if bypass is None else bypass
    schedulers = [Scheduler(policy, ttft_target_s, bypass) for _ in range(fleet.replicas)]
    simulation = Simulation(fleet, schedulers, shed, Feed(stages, seed, duration_s), seed, on_progress)
    simulation.clock.run()
    if on_end:
        on_end(simulation.workers)
    return simulation.outcomes


class Simulation:
    """The engines, the replicas and the arrivals of one run."""

    def __init__(
        self,
        fleet: VirtualFleet,
        schedulers: list[Scheduler],
        shed: bool,
        feed: Feed,
        seed: int,
        on_progress: Callable[[Outcome], None] | None = None,
    ) -> None:
        self.fleet = fleet
        self.clock = clock = VirtualClock()
        self.outcomes: list[Outcome] = []
        storage = storage_for(max(fleet.engines().values(), key=lambda config: config.storage_blocks))
        self.engines = {
            name: VirtualEngine(
                config,
                clock,
                Random(f"{seed}/{name}"),
                partial(self._publish, name),
                storage if config.storage_blocks else None,
            )
            for name, config in fleet.engines().items()
        }
        self.longest_sequence = next(iter(self.engines.values())).config.longest_sequence
        self._replicas = [
            VirtualReplica(str(number), each, shed, fleet, clock) for number, each in enumerate(schedulers)
        ]
        for replica in self._replicas:
            replica.join([peer for peer in self._replicas if peer is not replica])
        self.workers = [rank.worker for rank in self._replicas[0].ranks.values()]
        self._balancer = Random(f"{seed}/replicas")
        self._feed = feed
        self._on_progress = on_progress
        self._wake_s: float | None = None
        self._is_ticking = False
        clock.at(0.0, self._send_due)

    def submit(
        self,
        arrival: Arrival,
        shape: RequestShape,
        replica: VirtualReplica,
        on_result: Callable[[Booking | ApiError], None],
    ) -> None:
        try:
            result = replica.dispatcher.submit(shape, lambda: replica.pool, self.clock.now)
        except ApiError as error:
            on_result(error)
        else:
            if isinstance(result, Booking):
                on_result(result)
            else:
                result.on_result = on_result

    def end(self, arrival: Arrival, outcome: Outcome) -> None:
        outcome.end_s = self.clock.now
        self._feed.release(arrival, self.clock.now, outcome.completed)
        self.clock.at(self.clock.now, self._send_due)
        if self._on_progress:
            self._on_progress(outcome)

    def _send_due(self) -> None:
        while arrival := self._feed.take(self.clock.now):
            if not self._is_ticking:
                self._tick()
            _VirtualRequest(self, self._balancer.choice(self._replicas), arrival)
        if (wake_s := self._feed.wake_s) is not None and wake_s != self._wake_s:
            self._wake_s = wake_s
            self.clock.at(wake_s, self._send_due)

    def _tick(self) -> None:
        for replica in self._replicas:
            replica.tick()
        self._is_ticking = self._feed.running > 0
        if self._is_ticking:
            self.clock.at(self.clock.now + _TICK_S * self.fleet.time_scale, self._tick)

    def _publish(self, worker: str, changes: list[Change]) -> None:
        events = as_events(changes, self.fleet.block_size)
        for replica in self._replicas:
            self.clock.at(self.clock.now + self.fleet.hop_s, replica.apply, worker, events)


class _VirtualRequest:
    """One request, from its arrival to its last token. It drives the booking as the real pipeline does."""

    def __init__(self, simulation: Simulation, replica: VirtualReplica, arrival: Arrival) -> None:
        self._simulation, self._clock, self._hop_s = simulation, simulation.clock, simulation.fleet.hop_s
        self._arrival = arrival
        self._prompt = prompt = prompt_of(arrival.request)
        self._output_tokens = arrival.request.output_tokens
        self._outcome = outcome = Outcome(
            arrival_s=arrival.arrival_s,
            sent_s=simulation.clock.now,
            prompt_tokens=prompt.length,
            stage=arrival.stage,
            agent=arrival.agent,
        )
        simulation.outcomes.append(outcome)
        if prompt.length + self._output_tokens > simulation.longest_sequence:
            outcome.status, outcome.error = 400, "longer than a worker's KV cache"
            simulation.end(arrival, outcome)
            return
        name = arrival.request.session if simulation.fleet.session_hints else None
        shape = RequestShape(
            {"vllm": prompt},
            max_tokens=self._output_tokens,
            session=session_hash(name.encode()) if name else 0,
        )
        simulation.submit(arrival, shape, replica, self._dispatch)

    def _dispatch(self, booking: Booking | ApiError) -> None:
        simulation, outcome = self._simulation, self._outcome
        if isinstance(booking, ApiError):
            outcome.status, outcome.shed = booking.status, booking.status == 429
            simulation.end(self._arrival, outcome)
            return
        self._booking = booking
        outcome.prefill_worker = booking.prefill.rank.worker.id
        outcome.decode_worker = booking.decode.rank.worker.id
        self._prefill_engine = simulation.engines[outcome.prefill_worker]
        self._decode_engine = simulation.engines[outcome.decode_worker]
        self._packed = PackedPrompt.of(self._prompt, self._output_tokens, simulation.fleet.block_size)
        if booking.is_whole:
            leg = VirtualLeg(self._packed, self._output_tokens, self._generated)
        else:
            leg = VirtualLeg(self._packed, 1, self._prefilled)
            leg.keeps_blocks = True
        self._send(self._prefill_engine, leg)

    def _send(self, engine: VirtualEngine, leg: VirtualLeg) -> None:
        self._clock.at(self._clock.now + self._hop_s + self._simulation.fleet.tokenize_s, engine.add, leg)

    def _prefilled(self, leg: VirtualLeg, tokens: int) -> None:
        self._note_prefill(leg)
        self._clock.at(self._clock.now + self._hop_s, self._hand_off, leg)

    def _hand_off(self, prefill_leg: VirtualLeg) -> None:
        self._booking.prefill_ended(self._clock.now)
        leg = VirtualLeg(self._packed, self._output_tokens, self._generated)
        leg.on_reserved = partial(self._fetch, prefill_leg)
        self._send(self._decode_engine, leg)

    def _fetch(self, prefill_leg: VirtualLeg, leg: VirtualLeg) -> None:
        fleet = self._simulation.fleet
        landed_at = self._clock.now + fleet.profile.transfer_seconds(leg.uncomputed) * fleet.time_scale
        self._clock.at(landed_at, self._decode_engine.receive, leg)
        self._clock.at(landed_at, self._prefill_engine.free, prefill_leg)

    def _generated(self, leg: VirtualLeg, tokens: int) -> None:
        if self._outcome.cached_tokens is None:
            self._note_prefill(leg)
        self._clock.at(self._clock.now + self._hop_s, self._relay, tokens, leg.finished)

    def _relay(self, tokens: int, is_last: bool) -> None:
        now, outcome = self._clock.now, self._outcome
        if outcome.first_token_s is None:
            outcome.first_token_s = now
        outcome.output_tokens += tokens
        self._booking.streamed(tokens, now)
        if is_last:
            self._booking.completed(None, now)
            self._booking.release(now)
            self._simulation.end(self._arrival, outcome)

    def _note_prefill(self, leg: VirtualLeg) -> None:
        outcome, cached = self._outcome, leg.cached_tokens or 0
        tiers = ["device", *(tier.name for tier in self._simulation.fleet.tiers)]
        outcome.cached_tokens = cached
        outcome.cached_by_tier = {tier: leg.cached_by_tier[tier] for tier in tiers}
        config = self._prefill_engine.config
        prefill_s = config.profile.prefill_seconds(outcome.prompt_tokens, cached) + leg.load_seconds
        outcome.prefill_s = prefill_s * config.time_scale
