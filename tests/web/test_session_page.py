import contextlib
from datetime import timedelta

from playwright.async_api import expect

import steerq

HTML = '<img src=x onerror="document.title=1"><script>alert(1)</script>'


async def test_the_queue_is_worked_from_the_keyboard(open_console, chat, session_id, settings):
    settings(auto_merge_enabled=False)
    await chat.enqueue_many(["one", "two", "three", "four"])
    console = await open_console(session_id)
    keyboard = console.page.keyboard

    async def press(name, row=None):
        await console.tab_to(console.button(name, row), "Shift+Tab")
        await keyboard.press("Enter")

    await keyboard.type("A draft")
    await press("Remove", "four")
    await expect(console.queued).to_have_text(["one", "two", "three"])
    await press("Move up", "three")
    await expect(console.queued).to_have_text(["one", "three", "two"])
    await keyboard.press("Enter")  # The focus has moved with the row.
    await expect(console.queued).to_have_text(["three", "one", "two"])
    await press("Merge with above", "two")
    await expect(console.queued).to_have_text(["three", "one two"])
    await press("Edit", "three")
    await expect(console.box).to_have_value("three")
    await keyboard.type(", edited\n")
    await expect(console.queued).to_have_text(["three, edited", "one two"])
    await expect(console.box).to_have_value("A draft")
    await press("Send now", "one")
    await expect(console.queue).to_contain_text("Next")
    await press("Pause")
    await expect(console.button("Resume")).to_be_focused()
    status = await chat.status()
    assert (status.paused, [each.send_now for each in status.queue]) == (True, [False, True])
    await keyboard.press("Enter")
    await expect(console.button("Pause")).to_be_focused()

    settings(merge_enabled=False)
    await console.page.reload()
    await expect(console.queued).to_have_count(2)
    await expect(console.button("Merge with above")).to_have_count(0)
    await expect(console.page.get_by_role("switch")).to_have_count(0)


async def test_an_edit_cannot_erase_what_folded_in(open_console, chat, session_id):
    await chat.enqueue("First")
    console = await open_console(session_id)
    await console.button("Edit").click()
    await expect(console.box).to_have_value("First")
    await chat.enqueue("Second")
    await console.send("Rewritten")
    await expect(console.notice).to_contain_text("The message changed")
    await expect(console.box).to_have_value("Rewritten")
    await expect(console.queued).to_have_text(["First Second"])


async def test_undelivered_messages_are_retried_edited_or_dismissed(
    open_console, asq, chat, session_id
):
    with contextlib.suppress(steerq.RunFailed):
        async with chat.run() as run:
            await chat.steer("alpha")
            await chat.steer("beta")
            bob = asq.session(session_id, user="bob")
            await chat.configure(owner="bob")
            await bob.steer("gamma", attachments=[steerq.File(b"data", name="notes.txt")])
            await run.ack(await run.pull())
            await chat.steer("delta", park=True)
            raise steerq.RunFailed("Over quota")
    console = await open_console(session_id)
    await expect(console.undelivered).to_have_text(["alpha", "beta", "gamma", "delta"])
    await expect(console.timeline).to_contain_text("Over quota")

    await console.button("Retry", "alpha").click()
    await console.button("Dismiss", "beta").click()
    await console.button("Edit in composer", "gamma").click()
    await expect(console.box).to_have_value("gamma")
    await console.send("gamma, again")
    await expect(console.undelivered).to_have_text(["delta"])
    await console.button("Dismiss", "delta").click()
    await expect(console.undelivered).to_have_count(0)
    await console.reload()
    retried, edited = (await chat.status()).queue
    assert (retried.content, edited.content) == ("alpha", "gamma, again")
    assert await chat.download(edited.attachments[0]) == b"data"


async def test_html_shows_as_text_and_an_attachment_only_downloads(open_console, asq, session_id):
    html_id = f"{session_id} {HTML} #?&=+%"
    chat, data = asq.session(html_id), HTML.encode() * 10_000
    file = steerq.File(data, name="<b>page.html", mime_type="text/html")
    await chat.enqueue(HTML, attachments=[file])
    async with chat.run(take_turn=True):
        await chat.enqueue(HTML)
        console = await open_console(html_id)
        page = console.page
        await expect(page.get_by_role("heading", level=1)).to_have_text(html_id)
        await expect(console.messages).to_have_text([HTML])
        await expect(console.queued).to_have_text([HTML])
        async with page.expect_download() as download:
            await console.button("Download <b>page.html").click()
        assert (await (await download.value).path()).read_bytes() == data
        assert page.context.pages == [page]
        await expect(page.locator("main img, main script")).to_have_count(0)

        await page.get_by_role("link", name="Back to sessions").click()
        await page.get_by_role("searchbox").fill(session_id)
        await page.get_by_role("link", name=html_id).click()
        await expect(console.messages).to_have_text([HTML])

    policy = (await page.reload()).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in policy


async def test_a_long_queue_and_a_long_history_are_shown_a_part_at_a_time(
    open_console, chat, session_id, settings
):
    settings(max_per_session=0, auto_merge_enabled=False)
    await chat.enqueue_many([f"old {number}" for number in range(120)])
    await chat.send_now()
    async with chat.run(take_turn=True):
        pass
    await chat.enqueue_many([f"new {number} " + "x" * 5000 for number in range(1000)])
    console = await open_console(session_id)  # Its snapshot comes in parts.
    await expect(console.queue).to_contain_text("Show more (950 left)")
    await console.button("Show more (950 left)").click()
    await expect(console.queued).to_have_count(100)
    await expect(console.runs).to_have_text(["Completed"])
    await console.button("Show earlier").click()
    await expect(console.messages).to_have_text([f"old {number}" for number in range(120)])
    await chat.delete()
    await expect(console.page.get_by_role("alert")).to_have_text("This session has been deleted.")


async def test_a_hidden_tab_lets_go_of_its_watch_and_catches_up(
    open_console, steerq_server, chat, session_id
):
    set_hidden = """(value) => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    console = await open_console(session_id, token=steerq_server.create_token("worker", "runtime"))
    async with console.page.expect_event("requestfailed") as ended:
        await console.page.evaluate(set_hidden, True)
    assert (await ended.value).url.endswith("/Watch")
    await chat.enqueue("Meanwhile")
    await console.page.evaluate(set_hidden, False)
    await expect(console.queued).to_have_text(["Meanwhile"])
    # A runtime's token only reads.
    await expect(console.page.locator("main").locator("button, textarea")).to_have_count(0)


async def test_it_follows_a_session_past_retention_and_a_restart(open_console, start_server):
    server = start_server()

    async def run_once(text):
        async with server.async_client() as client:
            await client.session("chat").enqueue(text)
            async with client.session("chat").run(take_turn=True):
                pass

    await run_once("Forgotten")
    server.database.advance_clock(timedelta(days=8))
    await run_once("Kept")
    server.database.sql("DELETE FROM steerq.events WHERE revision <= 4")
    console = await open_console("chat", server=server)
    await expect(console.runs.last).to_have_text("Completed")
    server.kill()
    await expect(console.page.get_by_text("Reconnecting…")).to_be_visible()
    server.start()
    await run_once("After the restart")
    await expect(console.messages).to_contain_text(["Kept", "After the restart"])
    await expect(console.page.get_by_text("Reconnecting…")).to_be_hidden()
