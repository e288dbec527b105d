"""The rivals of `rivals.py`, and the same with the queues, session affinity and bypass that they offer.

Each is written from its project's documentation and source, and is given every agent's session id.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import rivals
from benchmarks.rivals import Dynamo, LlmD, Rival
from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.virtual.runner import Simulation
from kvrouter.simulator.core.scheduler import PREFILL_CHUNK
from kvrouter.simulator.workloads.feed import Feed


@dataclass(eq=False)
class Turn:
    session: str | None
    prompt: object
    pool: object
    send: Callable[[], None]
    arrived_at: float
    uncached: int = 0
    """On the rank that had the most of it, when it arrived."""

    @property
    def ranks(self):
        return self.pool.unsplit or self.pool.prefill


class Gate:
    """What a rival does before it places a request. This one sends at once."""

    interval_s = 0.05

    def __init__(self):
        self.waiting = []
        self.sending = None
        """The turn that the policy is being asked to place."""

    def arrive(self, turn, now):
        self.waiting.append(turn)
        self.poll(now)

    def poll(self, now):
        while turn := next(filter(self.may_send, self.waiting), None):
            self.send(turn)

    def may_send(self, turn):
        return True

    def send(self, turn):
        self.waiting.remove(turn)
        self.sending = turn
        turn.send()

    def ended(self, request):
        pass


class Affinity(Gate):
    """Hard affinity: a session stays on the ranks that its first turn was given."""

    def __init__(self):
        super().__init__()
        self.pins = {}

    def pinned(self, leg, choose, candidates, context):
        session = self.sending.session
        if rank := self.pins.get((session, leg)):
            return next(each for each in candidates if each.rank is rank)
        chosen = choose(candidates, context)
        if session:
            self.pins[session, leg] = chosen.rank
        return chosen


class Sticky(Affinity, Rival):
    """vllm-router's `sticky_least_loaded`, and SGLang's `manual`: a new session goes to the least loaded."""

    def choose_prefill(self, candidates, context):
        return self.pinned("prefill", super().choose_decode, candidates, context)

    def choose_decode(self, candidates, context):
        return self.pinned("decode", super().choose_decode, candidates, context)


class LlmDFlowControl(Gate, LlmD):
    """Holds in order of arrival while the mean rank has 5 requests waiting or 80% of its KV in use."""

    def may_send(self, turn):
        def saturation(state):
            used = state.load.active_blocks * state.index.block_size / state.index.capacity_tokens
            return max((len(state.load.backlog.prefills) - 1) / 5, used / 0.8)

        ranks = turn.ranks + [rank for ranks in turn.pool.decode.values() for rank in ranks]
        return turn is self.waiting[0] and sum(saturation(rank.state) for rank in ranks) < len(ranks)


class DynamoOptions(Affinity, Dynamo):
    """`queue` is --router-queue-policy, `threshold` --router-queue-threshold and `affinity`
    --router-session-affinity-ttl-secs. On a split fleet, --router-conditional-disagg is on.
    """

    def __init__(self, queue=None, threshold=0, affinity=False):
        super().__init__()
        self._queue, self._threshold, self._affinity = queue, threshold, affinity

    def arrive(self, turn, now):
        self.waiting.append(turn)
        if not self._queue or self._bypass(turn):
            self.send(turn)
        elif self._queue == "wspt":
            self.waiting.sort(key=lambda each: each.uncached)
        self.poll(now)

    def may_send(self, turn):
        pin = self.pins.get((turn.session, "prefill"))
        limit = self._threshold * PREFILL_CHUNK
        return any(rank.state.load.backlog.pending_tokens <= limit for rank in ([pin] if pin else turn.ranks))

    def choose_prefill(self, candidates, context):
        return self._bypass(self.sending) or self._choose(
            "prefill", super().choose_prefill, candidates, context
        )

    def choose_decode(self, candidates, context):
        whole = [Candidate(each.rank, each.prompt, is_whole=True) for each in candidates]
        rank = self._choose("decode", super().choose_prefill, whole, context).rank
        return next(each for each in candidates if each.rank is rank)

    def _choose(self, leg, choose, candidates, context):
        return (
            self.pinned(leg, choose, candidates, context) if self._affinity else choose(candidates, context)
        )

    def _bypass(self, turn):
        """The decode rank serves it whole if under 2,048 tokens, and under 70% of them, are new to it."""
        pin = self.pins.get((turn.session, "decode"))
        ranks = [pin] if pin else [rank for ranks in turn.pool.decode.values() for rank in ranks]
        if not ranks:
            return None
        decode = Dynamo.choose_prefill(self, [Candidate(rank, turn.prompt, True) for rank in ranks], None)
        missing = turn.prompt.length - decode.cached_tokens
        return decode if missing < min(2048, 0.7 * turn.prompt.length) else None


@dataclass(eq=False)
class _Program:
    tokens: int = 0
    turns: int = 0
    rank: object = None
    """None while it is paused."""
    is_acting: bool = False
    """Between a reply and the next request."""
    pauses_after_reply: bool = False


class ThunderAgent(Gate, Dynamo):
    """Dynamo's experimental port of ThunderAgent, for unsplit fleets. Clients must say when a session ends.

    Every 5 s it resumes programs up to 85% of a rank's KV, and above 95% pauses the smallest down to 80%.
    """

    _TICK_S, _FORCED_RESUME_S = 5, 1800

    def __init__(self):
        super().__init__()
        self._programs, self._ranks, self._tick_at = {}, [], 0.0

    def arrive(self, turn, now):
        self._ranks = turn.ranks
        if turn.session:
            is_anyone_paused = any(each.rank is None for each in self._programs.values())
            program = self._programs.setdefault(turn.session, _Program())
            program.tokens, program.is_acting = turn.prompt.length, False
            program.turns += 1
            if program.turns == 1 and not is_anyone_paused:
                self._place(program, 1.0)
        super().arrive(turn, now)

    def poll(self, now):
        if now >= self._tick_at:
            self._tick_at = now + self._TICK_S
            self._resume()
            self._pause()
            for turn in self.waiting:
                if not self.may_send(turn) and now - turn.arrived_at > self._FORCED_RESUME_S:
                    self._programs[turn.session].rank = min(self._ranks, key=self._used)
        super().poll(now)

    def may_send(self, turn):
        return not turn.session or self._programs[turn.session].rank is not None

    def choose_prefill(self, candidates, context):
        if program := self._programs.get(self.sending.session):
            return next(each for each in candidates if each.rank is program.rank)
        return super().choose_prefill(candidates, context)

    def ended(self, request):
        if request.ends_session:
            del self._programs[request.session]
        elif program := self._programs.get(request.session):
            program.tokens += request.output_tokens
            program.is_acting = True
            if program.pauses_after_reply:
                program.rank, program.pauses_after_reply = None, False

    def _used(self, rank):
        return sum(each.tokens for each in self._programs.values() if each.rank is rank)

    def _room(self, rank, share):
        return share * rank.state.index.capacity_tokens - self._used(rank)

    def _place(self, program, share):
        rank = min(self._ranks, key=self._used)
        if program.tokens <= self._room(rank, share):
            program.rank = rank

    def _resume(self):
        paused = [each for each in self._programs.values() if each.rank is None]
        room, chosen = sum(max(0, self._room(rank, 0.85)) for rank in self._ranks), []
        for program in sorted(
            paused, key=lambda each: (1 if each.turns == 1 else 2 * each.is_acting, each.tokens)
        ):
            if program.tokens <= room:
                room -= program.tokens
                chosen.append(program)
        for program in sorted(chosen, key=lambda each: -each.tokens):
            self._place(program, 0.85)

    def _pause(self):
        for rank in self._ranks:
            if self._room(rank, 0.95) < 0:
                here = [each for each in self._programs.values() if each.rank is rank]
                for program in sorted(here, key=lambda each: (not each.is_acting, each.tokens)):
                    if self._room(rank, 0.8) >= 0:
                        break
                    if program.is_acting:
                        program.rank = None
                    else:
                        program.pauses_after_reply = True


RIVALS = rivals.RIVALS | {
    "Sticky": Sticky,
    "llm-d, flow control": LlmDFlowControl,
    "Dynamo, bypass": DynamoOptions,
    "Dynamo, affinity": partial(DynamoOptions, affinity=True),
    "Dynamo, fcfs": partial(DynamoOptions, "fcfs"),
    "Dynamo, wspt": partial(DynamoOptions, "wspt"),
    "Dynamo, wspt 4": partial(DynamoOptions, "wspt", 4),
    "Dynamo, affinity, fcfs": partial(DynamoOptions, "fcfs", affinity=True),
    "Dynamo, affinity, wspt": partial(DynamoOptions, "wspt", affinity=True),
    "ThunderAgent": ThunderAgent,
}


def rivals_for(fleet):
    unfit = "Dynamo, bypass" if fleet.unsplit else "ThunderAgent"
    return [name for name in RIVALS if name != unfit]


class _GatedSimulation(Simulation):
    def __init__(self, gate, *arguments):
        super().__init__(*arguments)
        self._gate, self._is_polling = gate, False

    def submit(self, arrival, shape, replica, on_result):
        send = partial(super().submit, arrival, shape, replica, on_result)
        turn = Turn(arrival.request.session, shape.prompts["vllm"], replica.pool, send, self.clock.now)
        turn.uncached = turn.prompt.length - max(
            Candidate(rank, turn.prompt).cached_tokens for rank in turn.ranks
        )
        self._gate.arrive(turn, self.clock.now)
        if not self._is_polling:
            self._poll()

    def end(self, arrival, outcome):
        self._gate.ended(arrival.request)
        super().end(arrival, outcome)

    def _poll(self):
        self._gate.poll(self.clock.now)
        self._is_polling = bool(self._gate.waiting)
        if self._is_polling:
            self.clock.at(self.clock.now + self._gate.interval_s, self._poll)


def run_rival(name, fleet, stages, ttft_target_s, seed):
    """A rival has one replica, so that its queue and its sessions are all in one place."""
    policy = RIVALS[name]()
    arguments = (
        replace(fleet, replicas=1),
        [Scheduler(policy, ttft_target_s, False)],
        False,
        Feed(stages, seed),
        seed,
    )
    simulation = _GatedSimulation(policy, *arguments) if isinstance(policy, Gate) else Simulation(*arguments)
    simulation.clock.run()
    return simulation.outcomes
