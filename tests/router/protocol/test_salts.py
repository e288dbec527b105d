"""A salted body reaches its own tenant's cache and no other."""

import json

import pytest

from kvrouter.router.errors import ApiError
from kvrouter.router.handoff.salting import unsalted_apis
from kvrouter.router.protocol.apis import APIS, CHAT, PromptForm
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.other_apis import ALL_APIS, TOKENIZE
from kvrouter.router.protocol.salts import salt_body
from tests.support.bodies import body_for
from tests.support.fleets import split_fleet
from tests.support.rig import tokens, words


def salted(tenant, document, api=CHAT):
    body = Body(document if isinstance(document, bytes) else json.dumps(document).encode())
    salt_body(api, body, tenant)
    return json.loads(body.payload)


def body_with(api, kind, text):
    if api.path in APIS:
        return body_for(api.path, text)
    body = api.example | {api.prompt_field: text}
    if kind == "sglang" and api.path in ("/v1/score", "/classify"):
        return {"query": text, "items": ["So."]} if "score" in api.path else {"text": text}
    return body | {"documents": ["So."]}


def test_no_salt_of_a_clients_reaches_another_namespace():
    ours = salted("ours", {})["cache_salt"]
    owns = [{}, *({name: value} for name in ("cache_salt", "extra_key") for value in ("ours", ours))]
    salts = [salted(tenant, own).get("cache_salt") for tenant in ("ours", "theirs", None) for own in owns]
    assert len(set(salts)) == len(salts)
    assert salts.index(None) == 2 * len(owns)  # Only a shared tenant's plain request has none.
    assert salted(None, {"extra_key": ours})["extra_key"] != ours
    for empty in (None, "", []):
        assert salted("ours", {"cache_salt": empty})["cache_salt"] == ours
    assert salted("ours", {"cache_salt": ["", "a"]})["cache_salt"][0] == ours


def test_a_repeated_or_escaped_field_is_replaced_too():
    body = Body(rb'{"cache_salt": "a", "cache\u005fsalt": "b"}')
    salt_body(CHAT, body, "ours")
    assert json.loads(body.payload, object_pairs_hook=list) == [*salted("ours", {"cache_salt": "b"}).items()]


@pytest.mark.parametrize("salt", [5, {}, [None], True])
def test_a_salt_of_another_type_is_refused(salt):
    with pytest.raises(ApiError, match="cache_salt must be a string"):
        salted("ours", {"cache_salt": salt})


@pytest.mark.parametrize("spelling", ["uuid", r"u\u0075id"])
def test_media_ids_are_each_tenants_own(spelling):
    call = {"type": "tool_use", "input": {"uuid": "kept"}}
    document = json.dumps({"messages": [{"role": "user", "content": [{"ID": "cat"}, call]}]})
    raw = document.replace('"uuid"', '"ID"').replace('"ID"', f'"{spelling}"').encode()
    parts = [salted(tenant, raw)["messages"][0]["content"] for tenant in ("ours", "ours", "theirs", None)]
    assert parts[0] == parts[1]
    assert len({"cat", *(image["uuid"] for image, _ in parts)}) == 4
    assert all(other == call for _, other in parts)
    assert salted("ours", raw, TOKENIZE) == {"messages": [{"role": "user", "content": parts[0]}]}


@pytest.mark.parametrize(
    ("kind", "version"),
    [("vllm", "0.32.0"), ("vllm", "0.24.0"), ("sglang", "1.0.1"), ("sglang", "0.5.23"), ("sglang", "0.5.10")],
)
async def test_tenants_share_blocks_on_just_the_apis_that_are_called_unsalted(rig, kind, version):
    engine = await rig.engine(kind=kind, version=version)
    gateway = await rig.router(engine)
    shared = []
    (worker,) = gateway.router.fleet.workers
    offered = [api for api in ALL_APIS.values() if api.runs_model and worker.engine.offers(api, worker.facts)]
    for seed, api in enumerate(offered):
        hits = []
        for tenant in ("ours", "ours", "theirs"):
            if api.takes_form:
                reply = await gateway.http.post(api.path, files={"file": b"%d" % seed})
            else:
                body = salted(tenant, body_with(api, kind, words(100, seed)), api)
                reply = await gateway.http.post(api.path, json=body)
            assert reply.status_code == 200, reply.text
            await gateway.until_mirrors([engine])
            hits.append(engine.requests[-1].cached_tokens)
            if api.prompt_form is not PromptForm.UNREAD:
                assert int(reply.headers["x-kvrouter-cached-tokens"]) == hits[-1]
        assert hits[1] > 16
        shared += [api] if hits[2] else []
    assert unsalted_apis(worker) == shared


async def test_lmcache_gets_the_salt_as_a_tag_on_both_legs(rig):
    fleet = await split_fleet(rig, "lmcache")
    tags = []
    for salt in ("ours", "theirs"):
        await fleet.gateway.complete(tokens(300, 0), cache_salt=salt)
        sent, read = (each.requests[-1].json["kv_transfer_params"] for each in fleet.engines)
        assert read == {"lmcache.tag.salt": sent["lmcache.tag.salt"]}
        tags.append(read)
        await fleet.until_idle()  # Decode has found the chunks.
    assert tags[0] != tags[1]
