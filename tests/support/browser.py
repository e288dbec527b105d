"""Headless Chromium on the dashboard. It notes every request and error, so that a test can rule them out."""

import re
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

from playwright.async_api import async_playwright, expect

_OBTAINED = Path(__file__).parents[2] / ".tools" / "chromium"
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_TIMEOUT_MS = 40_000
# The page expects some of its requests to fail, and the browser logs each one.
_EXPECTED_ERROR = re.compile(r"Failed to load resource: (net::|.* status of (401|403|50\d))")


class Tab:
    def __init__(self, page):
        self.page = page
        self.requests, self.errors = [], []
        self._roots = []
        page.context.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        # A request that the page's policy blocks shows only here.
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))

    async def open(self, root, path="/dashboard"):
        self._roots.append(f"{root}/")
        await self.page.goto(root + path)

    async def shows(self, selector, text):
        await expect(self.page.locator(selector)).to_contain_text(text)

    async def press(self, name):
        await self.page.get_by_role("button", name=name, exact=True).click()

    async def refresh(self):
        """Poll now, and not in two seconds."""
        await self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    async def rows(self, panel):
        """The cells' texts of a panel's table, by column."""
        titles, *rows = await self.page.locator(f"{panel} table").first.evaluate(
            "table => [...table.rows].map(row => [...row.cells].map(cell => cell.textContent))"
        )
        return [dict(zip(titles, row, strict=True)) for row in rows if len(row) == len(titles)]

    async def fits(self, width):
        await self.page.set_viewport_size({"width": width, "height": 800})
        return await self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    def faults(self):
        strays = [url for url in self.requests if not url.startswith(tuple(self._roots))]
        return strays + [error for error in self.errors if not _EXPECTED_ERROR.match(error)]


@asynccontextmanager
async def open_tab(**options):
    program = _OBTAINED.resolve() if _OBTAINED.exists() else shutil.which("chromium")
    assert program, "the dashboard's tests need Chromium; `make test` obtains one"
    expect.set_options(timeout=_TIMEOUT_MS)
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=program, args=_OFFLINE) as browser,
    ):
        page = await browser.new_page(**options)
        page.set_default_timeout(_TIMEOUT_MS)
        yield Tab(page)
