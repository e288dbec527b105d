"""The client that talks to engines, against a server on a real socket."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import uvloop
from hypothesis import example, given
from hypothesis import strategies as st

from kvrouter.router.http.address import Address
from kvrouter.router.http.errors import NoReplyError, SilenceError, UpstreamError
from kvrouter.router.http.pool import ConnectionPool
from tests.properties.strategies import CUTS, DAMAGE, damaged, pieces
from tests.support.stub import Stub, chunk, reply

BODIES = st.lists(st.sampled_from([b"\r\n", b"0\r\n\r\n", b"HTTP/1.1 200 OK", b"\xff", b"text"]), max_size=5)


@st.composite
def replies(draw, framings=("length", "chunks", "close")):
    """A reply's bytes, its status and body, and whether the server closes the connection after it."""
    framing, status = draw(st.sampled_from(framings)), draw(st.sampled_from([200, 400, 503]))
    parts = draw(BODIES)
    body, trailer = b"".join(parts), draw(st.sampled_from([b"", b"X-Mark: late\r\n"]))
    interim = draw(st.sampled_from([b"", b"HTTP/1.1 103 Hints\r\nX-Mark: early\r\n\r\n"]))
    rest = {
        "length": b"Content-Length: %d\r\n\r\n%b" % (len(body), body),
        "chunks": b"Transfer-Encoding: chunked\r\n\r\n%b0\r\n%b\r\n" % (b"".join(map(chunk, parts)), trailer),
        "close": b"\r\n" + body,
    }[framing]
    return b"%bHTTP/1.1 %d X\r\nX-Mark: own\r\n%b" % (interim, status, rest), status, body, framing == "close"


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield runner.run


class Link:
    def __init__(self):
        self.stub, self.pool = Stub(), ConnectionPool()

    async def request(self, data, cuts=(), closes=False, body=b""):
        async def answer(call):
            for piece in pieces(data, cuts):
                if not call.writer.is_closing():
                    call.writer.write(piece)
                for _ in range(3):  # Enough turns of the loop for the piece to be read by itself.
                    await asyncio.sleep(0)
            if closes:
                call.writer.close()

        self.stub.routes["/"] = answer
        return await self.pool.request(Address.parse(self.stub.url), "POST", "/", [], body)

    async def exchange(self, *arguments):
        response = await self.request(*arguments)
        try:
            body = await response.read_all(2**20)
            return response.status, [value for name, value in response.headers if name == b"x-mark"], body
        finally:
            response.close()


@asynccontextmanager
async def linked():
    link = Link()
    await link.stub.start()
    try:
        async with asyncio.timeout(20):
            yield link
    finally:
        link.pool.close()
        await link.stub.stop()


@given(st.lists(st.tuples(replies(), CUTS, st.binary(max_size=9)), min_size=1, max_size=3))
def test_replies_arrive_whole_however_they_are_framed_and_cut(run, exchanges):
    async def check():
        async with linked() as link:
            for (data, status, body, closes), cuts, sent in exchanges:
                assert await link.exchange(data, cuts, closes, sent) == (status, [b"own"], body)
                assert link.stub.calls[-1].body == sent
            assert link.stub.connections == 1 + sum(closes for (*_, closes), _, _ in exchanges[:-1])

    run(check())


@given(replies(framings=("length", "chunks")), st.integers(0, 2**16), st.booleans(), CUTS)
def test_a_reply_that_is_cut_short_is_an_error_and_spoils_no_other(run, answer, place, from_end, cuts):
    data = answer[0]
    kept = len(data) - 1 - place % len(data) if from_end else place % len(data)

    async def check():
        async with linked() as link:
            with pytest.raises(UpstreamError) as caught:
                await link.exchange(data[:kept], cuts, True)
            assert isinstance(caught.value, NoReplyError) == (kept == 0)
            assert await link.exchange(reply("next")) == (200, [], b"next")

    run(check())


@given(replies(), DAMAGE, CUTS)
@example((reply("", 999),), [], [])
def test_damaged_bytes_give_an_error_or_a_status_that_can_be_relayed(run, answer, damage, cuts):
    async def check():
        async with linked() as link:
            try:
                status, _, _ = await link.exchange(damaged(answer[0], damage), cuts, True)
            except UpstreamError:
                assert damage or answer[0].startswith(b"HTTP/1.1 999")
            else:
                assert 200 <= status <= 599

    run(check())


@given(replies(framings=("chunks", "close")), st.booleans())
def test_a_reply_that_we_give_up_on_never_looks_whole_and_spoils_no_other(run, answer, reader_lags):
    async def check():
        async with linked() as link:
            response = await link.request(answer[0] if answer[3] else answer[0][:-1])
            response.fail(SilenceError())
            if reader_lags:
                assert await link.exchange(reply("meanwhile")) == (200, [], b"meanwhile")
            with pytest.raises(SilenceError):
                await response.read_all(2**20)
            response.close()
            assert await link.exchange(reply("next")) == (200, [], b"next")

    run(check())
