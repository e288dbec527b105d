"""The page in headless Chromium, in front of real routers."""

import re

from playwright.async_api import expect

from tests.router.scheduling.conversations.test_served import overloaded
from tests.support.prefix_proxy import PrefixProxy
from tests.support.process import Command
from tests.support.rig import tokens
from tests.support.stub import reply

MARKUP = "<img/src=x/onerror=alert(1)><i>text</i>"
KEY = "open-sesame"


async def test_the_demo_points_to_a_live_page_that_answers_the_three_questions(rig, tab):
    demo = await Command.start(rig.stack, "demo", "--port", "0")
    await tab.open(re.search(r"(http://\S+)/dashboard", await demo.line_with("/dashboard"))[1])
    await tab.shows("#size-answer", re.compile(r"^Yes.*device tier evicts.*raise --gpu.*At 2. the size"))
    await tab.shows("#routing-answer", re.compile(r"Predicted hits[1-9]\d?%Delivered hits[1-9]\d?%"))
    await tab.shows("#health-answer", "Prefill ready2 of 2Decode ready2 of 2")
    await tab.shows("#ages .legend", re.compile(r"^[1-9][\d.]*K tokens hit0 demoted[1-9][\d.]*K? dropped"))
    await tab.shows("#requests", re.compile(r"okprefill-\d → decode-\d"))
    for kind in ("hit", "dropped"):
        await expect(tab.page.locator(f"#ages rect.{kind}:not([height='0'])").first).to_be_visible()
    workers = await tab.rows("#workers")
    assert sorted(each["Worker"] for each in workers) == ["decode-1", "decode-2", "prefill-1", "prefill-2"]
    assert sum(int(each["Cached"]) for each in workers) > 0
    assert all(re.fullmatch(r"[\d.]+ m?s", each["p50"]) for each in await tab.rows("#latency"))
    assert await tab.fits(360)

    await tab.page.locator("#workers tr", has_text="decode-2").get_by_title("Show its cache ages").click()
    await expect(tab.page.get_by_label("Whose cache ages")).to_have_value("decode-2")
    await tab.press("Table")
    assert (await tab.rows("#ages"))[1]["Age"] == "1 s to 2 s"

    for scheme, channel in (("dark", r"\d\d"), ("light", r"2\d\d")):
        await tab.page.emulate_media(color_scheme=scheme)
        await expect(tab.page.locator("body")).to_have_css("background-color", re.compile(rf"\({channel},"))

    await demo.kill()
    await tab.refresh()
    await tab.shows("#notice", re.compile(r"The router is unreachable\..*figures are \d+ s old", re.S))
    await expect(tab.page.locator("#workers.stale")).to_contain_text("prefill-1")
    await tab.shows("#health-answer", "Cannot tell")


async def test_behind_a_prefix_it_asks_for_the_key_keeps_names_as_text_and_says_what_is_stale(rig, tab):
    engine = await rig.engine(model=MARKUP)
    odd = await rig.stub("sglang", routes={"/server_info": reply({"disaggregation_mode": MARKUP})})
    router = await rig.router(engine, f"{odd.url},name=odd", admin_key=KEY, admin_port="0")
    assert MARKUP in await router.until_warned("role", worker=1)
    await router.complete(tokens(64, seed=1), model=MARKUP)
    proxy = await PrefixProxy.start(rig, router.admin.base_url)
    await tab.open(proxy.url, "/dashboard/")

    field = tab.page.get_by_label("Admin key")
    await expect(field).to_be_focused()
    await field.fill("clé-鍵")
    await field.press("Enter")
    await tab.shows("#key-error", "refused")
    await field.fill(KEY)
    await tab.press("Open the dashboard")
    await tab.shows("#link", "Live")
    await tab.page.reload()

    await tab.press((await router.each("id"))[0])
    for panel in ("#problems", "#workers", "#requests"):
        await tab.shows(panel, MARKUP)
    assert await tab.page.locator("main img, main i").count() == 0
    await tab.shows("#routing-answer", "guessing on 1 worker")
    assert await tab.fits(360)

    proxy.broken["/admin/cache"] = reply("<h1>Bad gateway</h1>", 502)
    await tab.refresh()
    await tab.shows("#notice", "/admin/cache got a 502")
    await expect(tab.page.locator(".stale")).to_have_text([re.compile("^Too early"), re.compile("^device")])
    proxy.broken.clear()
    await tab.refresh()
    await expect(tab.page.locator("#notice")).to_be_hidden()

    proxy.flowing.clear()
    await tab.refresh()
    await tab.page.clock.set_system_time(await tab.page.evaluate("Date.now() / 1000 + 120"))
    await tab.shows("#notice", re.compile(r"to answer|not answered"))
    await tab.shows("#notice", re.compile(r"are \d min old"))
    proxy.flowing.set()

    await tab.press("Forget key")
    await expect(field).to_be_visible()
    assert MARKUP not in await tab.page.locator("body").text_content()
    assert await tab.page.evaluate("sessionStorage.length + localStorage.length") == 0
    assert [url for url in tab.requests if KEY in url] == []


async def test_an_empty_fleet_and_one_of_200_workers_are_both_readable(rig, tab):
    empty = await rig.router(ready=False)
    await tab.open(empty.url)
    await tab.shows("#health-answer", "No: it is not ready")
    await tab.shows("#problems", "no workers")
    await tab.shows("#size-answer", "Too early to tell")
    assert not re.search("NaN|undefined|null|Infinity", await tab.page.locator("body").text_content())

    host = await rig.stub()
    for number in range(200):
        host.routes[f"/{number}/v1/models"] = host.routes["/v1/models"]
        host.routes[f"/{number}/health"] = reply("", 500 if number == 150 else 200)
    specs = [f"{host.url}/{number},name=gpu-{number}" for number in range(200)]
    router = await rig.router(*specs, ready=False, probe_interval="5")
    await router.until("state", ["down" if number == 150 else "ready" for number in range(200)])
    await tab.open(router.url)

    async def names():
        return [each["Worker"] for each in await tab.rows("#workers")]

    await tab.shows("#health-answer", "199 ready, 1 down")
    await tab.shows("#problems li:first-child", re.compile("^unhealthy.*gpu-150"))
    assert ((await names())[0], len(await names())) == ("gpu-150", 20)
    await tab.press("Show all 200")
    await tab.press("Worker")
    assert await names() == [f"gpu-{number}" for number in range(200)]
    await tab.page.get_by_label("Filter the workers").fill("DOWN gpu-15")
    assert await names() == ["gpu-150"]

    await tab.page.locator("#problems li", has_text="no_events").get_by_text("Show all 199 workers").click()
    assert len(await names()) == 199
    await tab.page.get_by_label("Filter the workers").fill("gpu-7")
    await tab.press("State")
    await tab.press("gpu-75")
    await router.admin.post("/admin/workers/gpu-75/drain")
    await tab.refresh()
    await tab.shows("#workers > .scroll > table > tbody > tr:first-child", "gpu-75workerdraining")
    await expect(tab.page.get_by_role("button", name="gpu-75", expanded=True)).to_be_focused()
    assert await tab.fits(360)

    await tab.press("Pause")
    await tab.shows("#link", "Paused")
    await router.admin.delete("/admin/workers/gpu-75/drain")
    await tab.press("Resume")
    await expect(tab.page.locator("#workers")).not_to_contain_text("draining")


async def test_it_shows_conversations_that_take_turns(rig, tab):
    gateway, _ = await overloaded(rig)
    await tab.open(gateway.url, "/dashboard")
    await tab.shows("#conversations", re.compile(r"simtaking turns\d+%.* of 7.2K.*outgrow the caches"))
    assert await tab.fits(360)
