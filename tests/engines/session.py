"""`kvrouter serve` in front of real engines."""

from tests.engines.clients import Clients
from tests.engines.launch import HOME
from tests.support.process import Command


def _keep_log(router):
    with (HOME / "router.log").open("a") as log:
        print(router.output, file=log)


class Session:
    @classmethod
    async def start(cls, rig, engines, flags):
        """The router may be up before its engines are, as in a cluster."""
        self = cls()
        router = await Command.start(rig.stack, "serve", "--port", "0", "--bypass", "never", *flags)
        rig.stack.callback(_keep_log, router)
        self.gateway = await rig.gateway(await router.url())
        self.clients = Clients(rig.stack, self.gateway.url)
        for engine in engines:
            await engine.healthy()
        await self.gateway.until("state", ["ready"] * len(engines))
        await self.gateway.ready()
        return self

    async def ask(self, api, prompt, stream=False, **extra):
        """The router must have predicted the cache hit that the answer reports."""
        answer = await self.clients.ask(api, prompt, stream, **extra)
        print(
            f"\n  {api:11} streamed={stream!s:5} prompt={answer.prompt_tokens} "
            f"predicted={answer.predicted_tokens} cached={answer.cached_tokens} {answer.text!r}",
            end=" ",
        )
        assert answer.text.strip()
        assert answer.predicted_tokens == answer.cached_tokens
        return answer

    async def assert_all_is_well(self):
        workers = await self.gateway.workers()
        await self.gateway.until("active_blocks", [0] * len(workers))
        assert [worker["warnings"] for worker in workers] == [[]] * len(workers)
        for name in ("provisional_expired", "tokenize_fallbacks", "handoff_fallbacks", "retries"):
            assert await self.gateway.metric(f"{name}_total") == 0, name
