"""The HTTP port of a multi-node SGLang server's further nodes, which passes every health check."""

from kvrouter.simulator.api.server import Exchange


async def handle(exchange: Exchange) -> None:
    if exchange.path in ("/ping", "/health", "/health_generate"):
        await exchange.reply(200)
    else:
        await exchange.reply_json({"detail": "Not Found"}, 404)
