import re
from pathlib import Path

from playwright.async_api import expect

import steerq_server.web
from tests.web.support import PHONE

AUTO_MERGE = "Automatically merge consecutive messages"
SAFE_AREA = 34


async def test_a_token_signs_in_and_leaves_the_address_bar(open_console, steerq_server):
    console = await open_console(token="wröng 鍵")
    page = console.page
    await expect(page.get_by_role("alert")).to_contain_text("unknown or has been revoked")
    assert page.url == f"{steerq_server.http_url}/#/"
    await page.keyboard.type(f" {steerq_server.token} \n")
    await expect(page.get_by_role("banner")).to_contain_text("admin in default")
    await console.tab_to(console.button("Sign out"), "Shift+Tab")
    await page.keyboard.press("Enter")
    await page.reload()
    await expect(page.get_by_label("Token")).to_be_focused()
    assert steerq_server.token not in steerq_server.log


async def test_sessions_say_who_waits_and_why(open_console, steerq_server, session_id):
    token = steerq_server.create_token("operator", "service", tenant=session_id)
    async with steerq_server.async_client(token) as sq:
        approval, held, paused, running = map(sq.session, ["approval", "held", "paused", "running"])
        await sq.enqueue_many([(name, "Hello") for name in ("held", "paused")])
        await sq.enqueue_many([(f"waiting-{number:02}", "Hello") for number in range(50)])
        await held.stop()
        await paused.pause()
        async with approval.run() as run:
            await run.pause("May I deploy?")
        async with running.run():
            console = await open_console(token=token)
            rows = console.page.locator("tbody tr")
            await expect(rows).to_contain_text(
                [
                    re.compile(r"approvalPaused\d+s.*waits for a person: May I deploy\?"),
                    re.compile(r"heldHeld\d+sA run was stopped.*1 queued"),
                    re.compile(r"pausedPaused\d+sThe queue is paused"),
                    re.compile(r"runningRunning\d+s"),
                    re.compile(r"waiting-00Waiting\d+sNo worker of the pool “default”"),
                ]
            )
        await expect(rows.filter(has_text="running")).to_have_count(0)  # It refreshes itself.

    await console.page.get_by_role("radio", name="All").check()
    await expect(rows.filter(has_text="running")).to_contain_text("Idle")
    await console.button("Next").click()
    await expect(rows).to_have_count(4)
    await console.page.get_by_role("searchbox").fill("he")
    await expect(rows).to_have_count(1)
    await console.tab_to(console.page.get_by_role("link", name="held"))
    await console.page.keyboard.press("Enter")
    await expect(console.status).to_have_text("Held")


async def test_automatic_merge_is_on_until_an_admin_turns_it_off(open_console, start_server):
    server = start_server(max_per_session=25)
    admin = await open_console(server=server)
    await admin.open_settings()
    switch = admin.page.get_by_role("switch", name=AUTO_MERGE)
    await expect(switch).to_be_checked()
    await expect(switch).to_have_accessible_description(re.compile("joins the last queued"))
    await expect(admin.page.get_by_role("spinbutton")).to_have_value("25")
    await expect(admin.page.get_by_role("spinbutton")).to_be_disabled()
    await expect(admin.page.get_by_text("Locked by STEERQ_MAX_PER_SESSION")).to_be_visible()
    await admin.tab_to(switch)
    await admin.page.keyboard.press("Space")
    await admin.tab_to(admin.button("Save changes"))
    await admin.page.keyboard.press("Enter")
    await expect(admin.notice).to_have_text("Saved")

    server.stop()
    server.start()
    await admin.page.reload()
    await expect(switch).not_to_be_checked()
    await expect(admin.page.get_by_role("switch", name="Allow merging by hand")).to_be_checked()


async def test_a_member_cannot_change_the_queue_settings(open_console, steerq_server):
    member = await open_console(token=steerq_server.create_token("alice", "user"))
    await member.open_settings()
    card = member.page.get_by_role("region", name="Message Queue")
    await expect(card).to_contain_text("Only an admin can change these")
    await expect(card.locator("input:disabled")).to_have_count(3)
    await expect(card.locator("input:enabled")).to_have_count(0)


async def test_saving_sends_only_valid_changes(open_console, sq, settings):
    console = await open_console()
    await console.open_settings()
    capacity = console.page.get_by_role("spinbutton")
    await capacity.fill("")
    await capacity.press("Enter")
    await expect(console.notice).to_contain_text("must be a whole number")
    await console.button("Discard").click()
    await expect(capacity).to_have_value("10")
    settings(merge_enabled=False)  # Another admin, meanwhile.
    await capacity.fill("0")
    await capacity.press("Enter")
    await expect(console.notice).to_have_text("Saved")
    saved = sq.settings.get().effective
    assert (saved.max_per_session, saved.merge_enabled) == (0, False)


async def test_the_settings_fit_a_phone(open_console):
    console = await open_console(**PHONE)
    page = console.page
    devtools = await page.context.new_cdp_session(page)
    await devtools.send("Emulation.setSafeAreaInsetsOverride", {"insets": {"bottom": SAFE_AREA}})
    await console.open_settings()

    overflowing = await page.evaluate("""() => {
        const all = [...document.querySelectorAll("*")];
        const scrolls = (each) =>
            each.scrollHeight > each.clientHeight &&
            (each === document.documentElement || getComputedStyle(each).overflowY !== "visible");
        document.querySelector(".scroller").scrollTo(0, 1e6);
        return {
            down: all.filter(scrolls).map((each) => each.className),
            across: all.filter((each) => each.getBoundingClientRect().right > 375).length,
        };
    }""")
    assert overflowing == {"down": ["scroller"], "across": 0}

    async def boxes(selector):
        return [await each.bounding_box() for each in await page.locator(selector).all()]

    controls, rows = await boxes("input, button, a"), await boxes(".setting")
    assert min(min(each["width"], each["height"]) for each in controls) >= 44
    assert len({(each["x"], each["width"]) for each in rows}) == 1
    (bar,), (_, save) = await boxes(".save-bar"), await boxes(".save-bar button")
    assert rows[-1]["y"] + rows[-1]["height"] <= bar["y"]
    assert save["y"] + save["height"] <= PHONE["viewport"]["height"] - SAFE_AREA


def test_every_string_that_is_named_is_in_the_catalogue():
    folder = Path(steerq_server.web.__file__).with_name("console")
    catalogue = set(
        re.findall(r'^  "([\w.]+)":', (folder / "strings.js").read_text(), re.MULTILINE)
    )
    code = "".join(path.read_text() for path in folder.rglob("*.js"))
    named = set(re.findall(r'\bt\("([\w.]+)"', code))
    assert named
    assert named <= catalogue
