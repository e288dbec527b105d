"""Asks an engine for the batches that it still has in its replay buffer."""

import asyncio
from collections.abc import AsyncGenerator

import zmq

from kvrouter.events.addresses import needs_ipv6, resolve_host
from kvrouter.events.sockets import Context, Inbox

_END_MARKER = b"\xff" * 8
# When this queue is full, newer engines buffer the rest. Older ones drop it, and the stream asks again.
_QUEUED_BATCHES = 2500


class ReplayError(Exception):
    """The replay socket could not be reached, fell silent or sent something else."""


async def replay(
    context: Context, endpoint: str, timeout_s: float, start: int
) -> AsyncGenerator[tuple[int, bytes]]:
    """Yield (sequence number, payload) from `start` on. The first may be later than asked for."""
    wake = asyncio.Event()
    # A socket per request, so that the late tail of one replay cannot be taken for the next.
    inbox = Inbox(context, zmq.DEALER, wake.set)
    try:
        inbox.socket.set(zmq.RCVHWM, _QUEUED_BATCHES)
        async with asyncio.timeout(timeout_s):
            endpoint = await resolve_host(endpoint)
        inbox.socket.set(zmq.IPV6, needs_ipv6(endpoint))
        inbox.socket.connect(endpoint)
        inbox.socket.send_multipart([b"", start.to_bytes(8)], zmq.NOBLOCK)
        while True:
            wake.clear()
            frames = inbox.take()
            if frames is None:
                async with asyncio.timeout(timeout_s):
                    await wake.wait()
            elif len(frames) < 2 or len(frames[-2]) != 8:
                raise ReplayError("the reply is not an event batch")
            elif frames[-2] == _END_MARKER:
                return
            else:
                # Only newer releases put the topic in front, so count from the end.
                yield int.from_bytes(frames[-2]), frames[-1]
    except TimeoutError:
        raise ReplayError(f"no answer within {timeout_s:g} s") from None
    except (zmq.ZMQError, OSError) as error:
        raise ReplayError(str(error)) from error
    finally:
        inbox.close()
