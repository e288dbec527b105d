"""Runs the advisor on the event loop, and exchanges with the other replicas what each has left unserved."""

import asyncio
import logging
import time

from kvrouter.events.time_slicer import end_tasks
from kvrouter.router.scheduling.admission import AdmissionQueue
from kvrouter.router.scheduling.sizing.advice import SizingReport
from kvrouter.router.scheduling.sizing.advisor import Advisor, UnservedByModel
from kvrouter.router.scheduling.sizing.model_sizing import INTERVAL_S
from kvrouter.state.store import Store

log = logging.getLogger(__name__)

_TOPIC = "unserved"


class Sizing:
    def __init__(self, advisor: Advisor, admission: AdmissionQueue, store: Store) -> None:
        self.advisor = advisor
        self._admission = admission
        self._store = store
        admission.on_turned_away = advisor.turned_away
        store.questions.answerers[_TOPIC] = self._own_unserved
        self._task = asyncio.create_task(self._keep_updating())

    def report(self) -> SizingReport:
        return SizingReport([each.advice for each in self.advisor.models.values()], *self.advisor.targets)

    async def update(self, now: float) -> None:
        store, admission = self._store, self._admission
        # A replica that does not answer is left out. What it serves is still seen, in its bookings.
        others = await store.questions.ask(_TOPIC, "", UnservedByModel)
        unserved = [self.advisor.unserved(admission.held, now), *others.by_replica.values()]
        censuses = admission.dispatcher.gate.census(now)
        await store.slicer.run(self.advisor.update(unserved, censuses, store.is_down, now))

    async def close(self) -> None:
        await end_tasks(self._task)

    async def _own_unserved(self, argument: str) -> UnservedByModel:
        return self.advisor.unserved(self._admission.held, time.monotonic())

    async def _keep_updating(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_S)
            try:
                await self.update(time.monotonic())
            except Exception:
                log.exception("working out the fleet's size failed")
