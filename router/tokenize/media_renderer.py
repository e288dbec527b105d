"""Gets a prompt's true tokens, with the engine's names for its media, wherever that is cheap."""

from contextlib import suppress

from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.salts import SALT_FIELD
from kvrouter.router.tokenize.counters import TokenizeCounters, TokenizeFallback, TokenizeReason
from kvrouter.router.tokenize.errors import NoTokensError
from kvrouter.router.tokenize.media import Rendering, Renderings, StandIns, digest_of
from kvrouter.router.tokenize.remote import RemoteTokenizer, Unconverted
from kvrouter.router.workers.worker import Worker

# Encoding a larger body for a worker would block the event loop for too long.
_MAX_BODY_BYTES = 8 * 2**20
_MAX_FAILURES = 4096


class MediaRenderer:
    def __init__(self, remote: RemoteTokenizer, counters: TokenizeCounters) -> None:
        self._remote = remote
        self._counters = counters
        self._renderings = Renderings()
        self._failed: dict[bytes, None] = {}
        """Later turns of these keep their stand-ins, so that they match the first and wait for no worker."""

    async def render(
        self, body: Body, request: Unconverted, stand_ins: StandIns, ours: bytes, workers: list[Worker]
    ) -> Rendering | None:
        """`ours` is the prompt's tokens with the stand-ins. None if those must do."""
        facts = workers[0].facts
        fields = workers[0].engine.prompt_rules.media_render_fields(body, facts.version)
        if fields is None or stand_ins.needs_fetch:
            return None
        # With the salt, no tenant can tell from a quick answer what another has sent.
        key = digest_of([facts.base_model, body.get(SALT_FIELD), request.api.path, fields, stand_ins.digests])
        if theirs := self._renderings.recall(key, ours):
            return theirs
        if key in self._failed or len(body.raw) > _MAX_BODY_BYTES:
            return None
        with suppress(NoTokensError):
            if theirs := await self._remote.render_media(
                request._replace(fields=request.fields | fields), workers
            ):
                self._counters.fallbacks[TokenizeFallback.WORKER, TokenizeReason.MEDIA] += 1
                self._renderings.remember(key, ours, theirs)
                return theirs
        self._failed[key] = None
        if len(self._failed) > _MAX_FAILURES:
            del self._failed[next(iter(self._failed))]
        return None
