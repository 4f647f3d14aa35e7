from urllib.parse import quote, urlencode

from playwright.async_api import expect

PATIENCE_MS = 20_000
PHONE = {"viewport": {"width": 375, "height": 600}, "has_touch": True, "is_mobile": True}


class Console:
    """A tab of the console, with the parts that tests look at."""

    def __init__(self, page):
        self.page = page
        self.box = page.get_by_role("textbox", name="Message")
        self.notice = page.locator(".notice")
        self.status = page.locator(".session-head .status")
        self.timeline = page.get_by_role("region", name="Timeline")
        self.messages = self.timeline.locator(".content")
        self.runs = self.timeline.locator(".run-state b")
        self.queue = page.get_by_role("region", name="Queue", exact=True)
        self.queued = self.queue.locator(".content")
        self.undelivered = page.get_by_role("region", name="Not delivered").locator(".content")

    async def sign_in(self, url, token, session=None):
        fragment = {"token": token} | ({"session": session} if session else {})
        await self.page.goto(f"{url}/#{urlencode(fragment, quote_via=quote)}")
        if session:
            await self._loaded()

    def button(self, name, row=None):
        within = self.page.get_by_role("listitem").filter(has_text=row) if row else self.page
        return within.get_by_role("button", name=name, exact=True)

    async def send(self, text, keys="Enter"):
        await self.box.fill(text)
        await self.box.press(keys)

    async def open_settings(self):
        await self.page.get_by_role("link", name="Settings").click()
        await expect(self.page.get_by_role("heading", name="Message Queue")).to_be_visible()

    async def reload(self):
        """Checks that the timeline and the queue are the same afterwards."""
        await expect(self.timeline).not_to_contain_text("Sending…")
        before = await self._text()
        await self.page.reload()
        await self._loaded()
        assert await self._text() == before

    async def tab_to(self, control, keys="Tab"):
        for _ in range(40):
            if await control.evaluate("element => element === document.activeElement"):
                return
            await self.page.keyboard.press(keys)
        raise AssertionError(f"{control} cannot be reached from the keyboard")

    async def _loaded(self):
        await expect(self.timeline).to_have_attribute("aria-busy", "false")

    async def _text(self):
        return await self.page.evaluate("""() => {
            const main = document.querySelector("main").cloneNode(true);
            main.querySelectorAll(".elapsed, .notice").forEach((each) => each.remove());
            return main.textContent;
        }""")
