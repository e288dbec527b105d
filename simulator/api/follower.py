"""The HTTP port of any node but the first in a multi-node SGLang server. It only passes health checks."""

from kvrouter.simulator.http.server import Exchange


async def handle(exchange: Exchange) -> None:
    if exchange.path in ("/ping", "/health", "/health_generate"):
        await exchange.reply(200)
    else:
        await exchange.reply_json({"detail": "Not Found"}, 404)
