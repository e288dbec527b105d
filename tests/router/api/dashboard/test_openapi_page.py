async def test_the_openapi_page_needs_nothing_but_the_router(rig, tab):
    gateway = await rig.router(ready=False)
    await tab.open(gateway.url, "/docs")
    await tab.shows("#swagger-ui", "/admin/explain")
