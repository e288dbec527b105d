"""Web pages of other sites, and probes by HEAD."""

import pytest

from kvrouter.router.config.load import load_settings
from kvrouter.router.config.values import ConfigError
from tests.support.bodies import body_for
from tests.support.browser import open_tab
from tests.support.stub import reply

CHAT = "/v1/chat/completions"
NAMED, OTHER = "https://chat.example.com", "https://other.example.com"
ALLOWED = "access-control-allow-origin"
FETCH = """async ([url, options]) => {
    try {
        const reply = await fetch(url, options);
        return {status: reply.status, text: await reply.text(), headers: Object.fromEntries(reply.headers)};
    } catch { return null; }
}"""


async def test_a_browser_lets_only_a_named_page_in_and_only_to_the_clients_routes(rig):
    page = reply("").replace(b"application/json", b"text/html")
    named, other = [await rig.stub(routes={"/": page}) for _ in range(2)]
    gateway = await rig.router(await rig.engine(), cors_origin=[named.url], api_key="k", admin_key="k")
    headers = {"authorization": "Bearer k", "content-type": "application/json", "x-stainless-lang": "js"}
    body = '{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": true}'
    async with open_tab() as tab:

        async def fetch(path, **options):
            return await tab.page.evaluate(FETCH, [gateway.url + path, {"headers": headers, **options}])

        await tab.open(named.url, "/")
        streamed = await fetch(CHAT, method="POST", body=body)
        assert streamed["text"].endswith("[DONE]\n\n")
        assert {"x-request-id", "x-kvrouter-prefill"} <= streamed["headers"].keys()
        assert (await fetch("/v1/models"))["status"] == 200
        assert (await fetch(CHAT, method="POST", headers={}))["status"] == 401
        assert [await fetch("/admin/workers"), await fetch("/metrics", headers={})] == [None, None]
        await tab.open(other.url, "/")
        assert await fetch(CHAT, method="POST", body=body) is None


async def test_without_a_key_only_a_named_origin_is_served(rig):
    gateway = await rig.router(await rig.engine(), cors_origin=[NAMED])

    async def ask(method, path, origin):
        headers = {"origin": origin, "sec-fetch-site": "cross-site"}
        answer = await gateway.http.request(method, path, json=body_for(CHAT), headers=headers)
        return answer.status_code, answer.headers.get(ALLOWED)

    assert await ask("POST", CHAT, NAMED) == (200, NAMED)
    assert await ask("POST", CHAT, OTHER) == (403, None)
    assert await ask("GET", "/admin/workers", NAMED) == (403, None)


async def test_by_default_no_origin_is_let_in_even_if_the_engine_would(rig):
    async def admit_any_origin(call):
        header = b"%b: *\r\n" % ALLOWED.encode() if "origin" in call.headers else b""
        return reply({}).replace(b"content-type", header + b"content-type")

    gateway = await rig.router((await rig.stub(routes={CHAT: admit_any_origin})).url, api_key="k")
    headers = {"origin": NAMED, "authorization": "Bearer k", "access-control-request-method": "POST"}
    answers = [
        await gateway.http.request(method, CHAT, json=body_for(CHAT), headers=headers)
        for method in ("OPTIONS", "POST")
    ]
    assert [(each.status_code, ALLOWED in each.headers) for each in answers] == [(405, False), (200, False)]


def test_origins_are_read_as_browsers_write_them(tmp_path):
    given, read = ["HTTPS://Chat.example.com:443/", "http://[::1]:3000"], (NAMED, "http://[::1]:3000")
    (tmp_path / "config.yaml").write_text(f"cors_origin: {given}")
    assert load_settings({"cors_origin": given}, {}).cors_origin == read
    assert load_settings({}, {"KVROUTER_CORS_ORIGIN": ", ".join(given)}).cors_origin == read
    assert load_settings({"config": str(tmp_path / "config.yaml")}, {}).cors_origin == read


@pytest.mark.parametrize("text", ["*", "null", "chat.example.com", "https://*.example.com", f"{NAMED}/app"])
def test_what_is_no_origin_is_refused(text):
    with pytest.raises(ConfigError, match=r"--cors-origin: cors_origin: .* is not an origin"):
        load_settings({"cors_origin": [text]}, {})


async def test_the_probes_answer_head(rig):
    serving, empty = await rig.router(await rig.engine(), api_key="k"), await rig.router(ready=False)
    answers = [await each.http.head(path) for each in (serving, empty) for path in ("/health", "/ready")]
    assert [each.status_code for each in answers] == [200, 200, 200, 503]
