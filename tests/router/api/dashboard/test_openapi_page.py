from kvrouter.router.protocol.apis import APIS, CHAT


async def test_the_openapi_page_needs_nothing_but_the_router(rig, tab):
    gateway = await rig.router(ready=False)
    await tab.open(gateway.url, "/docs")
    await tab.shows("#swagger-ui", "/admin/explain")


async def test_the_openapi_page_calls_an_inference_route_with_a_client_key(rig, tab):
    engine = await rig.engine()
    gateway = await rig.router(engine, api_key="client-secret")
    await tab.open(gateway.url, "/docs")
    page = tab.page
    await page.click(".auth-wrapper .authorize")
    form = page.locator(".auth-container", has_text="ClientKey")
    await form.locator("input").fill("client-secret")
    await form.locator("button.authorize").click()
    await form.locator("button.btn-done").click()
    await page.click('.opblock-summary-path[data-path="/v1/chat/completions"]')
    await page.click(".try-out__btn")
    await page.click(".execute")
    await tab.shows(".live-responses-table", "chat.completion")
    assert engine.requests[0].json["messages"] == CHAT.example["messages"]


async def test_every_example_is_served_and_is_listed_on_an_admin_port_too(rig):
    gateway = await rig.router(await rig.engine(), admin_port="0")
    paths = (await gateway.admin.get("/openapi.json")).json()["paths"]
    for path, api in APIS.items():
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        answer = await gateway.http.post(path, json=example | {"model": "sim"})
        assert (example, answer.status_code) == (api.example, 200)


async def test_head_and_304_replies_carry_a_right_length(rig):
    gateway, asset = await rig.router(ready=False), "/docs/assets/swagger-ui.css"
    whole = await gateway.http.get(asset)
    head = await gateway.http.head(asset)
    assert (head.headers["content-length"], head.content) == (str(len(whole.content)), b"")
    unchanged = await gateway.http.get(asset, headers={"if-none-match": whole.headers["etag"]})
    assert (unchanged.status_code, "content-length" in unchanged.headers) == (304, False)
