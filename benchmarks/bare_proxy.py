"""What a split request costs on uvicorn and FastAPI alone: two legs, and no tokens, routing or figures."""

import argparse

import msgspec
import uvicorn
from fastapi import FastAPI, Request, Response

from kvrouter.router.http.address import Address
from kvrouter.router.http.pool import ConnectionPool

_CHAT = "/v1/chat/completions"
_fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def build_app(prefill, decode):
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    pool = ConnectionPool()

    async def leg(address, fields):
        return (await pool.fetch(address, _CHAT, [], msgspec.json.encode(fields)))[1]

    async def chat(request: Request):
        fields = _fields_of(await request.body())
        held = await leg(
            prefill, fields | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        )
        reply = await leg(decode, fields | {"kv_transfer_params": _fields_of(held)["kv_transfer_params"]})
        return Response(reply, media_type="application/json")

    app.add_route(_CHAT, chat, ["POST"])
    app.add_route("/ready", lambda _: Response())
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("prefill", "decode", "--host", "--port", "--log-level"):
        parser.add_argument(name)
    options = parser.parse_args()
    uvicorn.run(
        build_app(Address.parse(options.prefill), Address.parse(options.decode)),
        host=options.host,
        port=int(options.port),
        log_level=options.log_level,
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
