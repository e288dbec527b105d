"""HTTPS on the router's ports."""

import asyncio
import gzip
import ssl

import httpx
import pytest
import trustme
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization

from kvrouter.router.app import certificate
from kvrouter.router.app.run import run_router
from kvrouter.router.cli.status import status
from kvrouter.router.config.load import load_settings
from kvrouter.router.config.values import ConfigError
from tests.support.bodies import body_for
from tests.support.process import Command
from tests.support.raw_client import RawClient, head, request
from tests.support.rig import Gateway
from tests.support.stub import reply
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"


class Issuer:
    def __init__(self, folder):
        self._authority = trustme.CA()
        self.chain, self.key = folder / "tls.crt", folder / "tls.key"
        self.flags = {"tls_cert": str(self.chain), "tls_key": str(self.key)}
        self.trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._authority.configure_trust(self.trust)

    def issue(self, name="127.0.0.1"):
        issued = self._authority.issue_cert(name)
        issued.cert_chain_pems[0].write_to_path(self.chain)
        issued.private_key_pem.write_to_path(self.key)


@pytest.fixture
def issuer(tmp_path):
    issuer = Issuer(tmp_path)
    issuer.issue()
    return issuer


async def serve(rig, issuer, worker, **flags):
    started = await rig.router(worker, ready=False, **issuer.flags | flags)
    http, admin = [
        await rig.stack.enter_async_context(
            httpx.AsyncClient(base_url=each.base_url, verify=issuer.trust, trust_env=False, timeout=60)
        )
        for each in (started.http, started.admin)
    ]
    gateway = Gateway(started.url, http, admin)
    gateway.stop, gateway.port = started.stop, http.base_url.port
    await gateway.ready()
    return gateway


async def connect(rig, gateway, issuer, name="127.0.0.1"):
    reader, writer = await asyncio.open_connection(
        "127.0.0.1", gateway.port, ssl=issuer.trust, server_hostname=name
    )
    rig.stack.callback(writer.transport.abort)
    return reader, writer


async def test_both_ports_serve_https(rig, issuer):
    gateway = await serve(rig, issuer, await rig.engine(), admin_port="0")
    assert {gateway.http.base_url.scheme, gateway.admin.base_url.scheme} == {"https"}
    assert (await gateway.http.post(CHAT, json=body_for(CHAT))).json()["choices"]
    assert (await gateway.http.post(CHAT, json=body_for(CHAT, stream=True))).text.endswith("[DONE]\n\n")
    assert await gateway.each("state") == ["ready"]


async def test_large_bodies_pass_and_a_refusal_reaches_a_client_that_is_still_sending(rig, issuer):
    text = "x" * 3 * 2**20
    stub = await rig.stub(routes={"/v1/embeddings": reply({"text": text})})
    gateway = await serve(rig, issuer, stub.url, max_body_bytes="4MiB")
    body = {"input": "a", "padding": text}
    answer = await gateway.http.post("/v1/embeddings", json=body, headers={"connection": "close"})
    assert (answer.json(), len(stub.calls_to("/v1/embeddings")[0].body) > len(text)) == ({"text": text}, True)
    refusal = await gateway.http.post(CHAT, content=text * 3, headers={"connection": "close"})
    assert refusal.status_code == 413


async def test_a_client_that_leaves_aborts_its_request(rig, issuer):
    engine = await rig.engine()
    gateway = await serve(rig, issuer, engine)
    engine.pause()
    _, writer = await connect(rig, gateway, issuer)
    writer.write(request(CHAT, body_for(CHAT)))
    await eventually(lambda: engine.open_requests)
    writer.close()
    await eventually(lambda: not engine.open_requests)


async def test_clients_that_speak_no_tls_are_told_or_dropped(rig, issuer):
    gateway = await serve(rig, issuer, await rig.engine())
    plain = await RawClient.open(rig, gateway, head("/health", method="GET"))
    assert "https://" in (await plain.reply()).json()["error"]["message"]
    await (await RawClient.open(rig, gateway, gzip.compress(b"no handshake"))).rest()
    assert (await gateway.http.get("/health")).status_code == 200


async def test_a_handshake_that_stalls_times_out(rig, issuer):
    gateway = await rig.router(ready=False, upload_timeout="0.05", **issuer.flags)
    assert await (await RawClient.open(rig, gateway, b"\x16\x03\x01")).rest() == b""


async def test_an_idle_client_does_not_hold_up_the_stop(rig, issuer):
    gateway = await serve(rig, issuer, await rig.engine())
    _, writer = await connect(rig, gateway, issuer)
    writer.transport.pause_reading()
    async with asyncio.timeout(25):
        await gateway.stop()


async def test_a_renewed_certificate_is_used_and_a_bad_one_is_not(rig, issuer, monkeypatch):
    monkeypatch.setattr(certificate, "_POLL_INTERVAL_S", 0.01)
    gateway = await serve(rig, issuer, await rig.engine())
    issuer.key.write_text("half written")
    await eventually(lambda: gateway.metric("tls_certificate_reloads_total", outcome="refused"))
    await connect(rig, gateway, issuer)
    issuer.issue("renewed.test")
    await eventually(lambda: gateway.metric("tls_certificate_reloads_total", outcome="loaded"))
    await connect(rig, gateway, issuer, "renewed.test")


async def test_status_reaches_a_router_whose_certificate_has_another_name(rig, issuer):
    issuer.issue("router.test")
    gateway = await rig.router(ready=False, **issuer.flags)
    result = await asyncio.to_thread(CliRunner().invoke, status, ["--url", gateway.url])
    assert (result.exit_code, "No workers" in result.output) == (0, True)
    result = await asyncio.to_thread(CliRunner().invoke, status, ["--url", gateway.url.replace("s:", ":")])
    assert f"give --url {gateway.url}" in result.output


async def test_one_file_may_hold_both(rig, issuer):
    issuer.chain.write_bytes(issuer.key.read_bytes() + issuer.chain.read_bytes())
    gateway = await serve(rig, issuer, await rig.engine(), tls_key=None)
    assert (await gateway.http.get("/health")).status_code == 200


def encrypt_key(issuer):
    key = serialization.load_pem_private_key(issuer.key.read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    issuer.key.write_bytes(key.private_bytes(*form, serialization.BestAvailableEncryption(b"secret")))


def replace_key(issuer):
    chain = issuer.chain.read_bytes()
    issuer.issue()
    issuer.chain.write_bytes(chain)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda issuer: issuer.chain.unlink(), "tls_cert: cannot read .*tls.crt: No such file"),
        (lambda issuer: issuer.key.unlink(), "tls_key: cannot read .*tls.key: No such file"),
        (lambda issuer: issuer.chain.write_bytes(b"\x30\x82"), "tls.crt holds no certificate in PEM form"),
        (lambda issuer: issuer.chain.write_bytes(issuer.chain.read_bytes()[:200]), "is damaged"),
        (lambda issuer: issuer.flags.pop("tls_key"), "tls.crt holds no private key"),
        (lambda issuer: issuer.flags.pop("tls_cert"), "--tls-key: tls_key needs tls_cert"),
        (encrypt_key, "tls.key is encrypted"),
        (replace_key, "the key does not belong to the first certificate"),
    ],
)
async def test_bad_files_are_refused_by_name(issuer, spoil, message):
    spoil(issuer)
    with pytest.raises(ConfigError, match=message):
        async with run_router(load_settings({"port": "0", **issuer.flags}, {})):
            pass


async def test_check_reads_the_files(rig, issuer):
    flags = "serve", "--check", "--tls-cert", str(issuer.chain), "--tls-key", str(issuer.key)
    good = await Command.start(rig.stack, *flags)
    assert await good.ended() == 0
    replace_key(issuer)
    bad = await Command.start(rig.stack, *flags)
    await bad.line_with("the key does not belong to the first certificate")
    assert await bad.ended() == 2
