"""How the page and its assets are served."""

import re


async def test_the_page_needs_no_key_has_a_strict_policy_and_stays_on_the_admin_port(rig):
    router = await rig.router(ready=False, admin_key="secret", admin_port="0")
    keyless = (await rig.gateway(str(router.admin.base_url))).http
    page = await keyless.get("/dashboard")
    assets = re.findall(r'(?:src|href)="([^"]+)"', page.text)
    assert "dashboard/main.js" in assets
    for reply in [page, *[await keyless.get(f"/{asset}") for asset in assets]]:
        assert (reply.status_code, reply.headers["x-content-type-options"]) == (200, "nosniff")
        rules = dict(rule.split(" ", 1) for rule in reply.headers["content-security-policy"].split("; "))
        assert rules["default-src"] == rules["frame-ancestors"] == "'none'"
        assert set(rules.values()) == {"'none'", "'self'", "'script'"}

    for path in ("/dashboard/missing.js", "/dashboard/routes.py", "/dashboard/..%2Froutes.py"):
        assert (await keyless.get(path)).json()["error"]["code"] == "unknown_route"
    assert (await router.http.get("/dashboard")).status_code == 404
