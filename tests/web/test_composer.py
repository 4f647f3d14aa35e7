import asyncio

from playwright.async_api import expect

from tests.web.support import PHONE


async def start_work(open_console, session_id):
    console = await open_console(session_id)
    await console.send("Build a parser")
    await expect(console.runs).to_have_text(["Working"])
    return console


async def test_a_steer_shows_at_once_and_then_takes_its_place(open_console, session_id, tools):
    console = await start_work(open_console, session_id)
    file = {"name": "grammar.txt", "mimeType": "text/plain", "buffer": b"a | b"}
    await console.page.locator("input[type=file]").set_input_files(file)
    await console.send("Use Rust")
    steer = console.timeline.locator(".message.steer")
    await expect(steer).to_contain_text("Waiting for the next tool boundary")
    await expect(console.button("Download grammar.txt")).to_be_visible()
    await console.reload()

    tools.set()
    await expect(console.runs).to_have_text(["Completed"])
    await expect(console.timeline.get_by_role("listitem")).to_contain_text(
        ["Run", "Build a parser", "Tool boundary 1", "Applied at index 2", "Completed"]
    )
    await expect(steer).to_contain_text("Use Rust")
    await console.reload()


async def test_a_queued_message_waits_for_a_turn_of_its_own(open_console, session_id, tools):
    console = await start_work(open_console, session_id)
    await console.send("Then add tests", "Control+Enter")
    await expect(console.queued).to_have_text(["Then add tests"])
    await console.reload()

    tools.set()
    await expect(console.runs).to_have_text(["Completed", "Completed"])
    await expect(console.messages).to_have_text(["Build a parser", "Then add tests"])
    await expect(console.queued).to_have_count(0)
    await console.reload()


async def test_an_interrupt_stops_the_run_and_goes_next(open_console, session_id, tools):
    console = await start_work(open_console, session_id)
    await console.send("Fix the build first", "Alt+Enter")
    await expect(console.runs).to_have_text(["Stopped", "Working"])
    await expect(console.timeline.locator(".interrupt")).to_contain_text("Fix the build first")
    await console.reload()

    tools.set()
    await expect(console.runs).to_have_text(["Stopped", "Completed"])


async def test_the_preference_swaps_enter_and_its_other(
    open_console, steerq_server, chat, session_id
):
    await chat.configure(owner=session_id)
    console = await open_console(session_id, token=steerq_server.create_token(session_id, "user"))
    await console.open_settings()
    await console.page.get_by_role("radio", name="Queue").check()
    await console.button("Save changes").click()
    await expect(console.notice).to_have_text("Saved")
    async with chat.run():
        await console.page.go_back()
        await expect(console.status).to_have_text("Running")
        await console.send("Later")
        await console.send("Now", "Meta+Enter")
        await expect(console.queued).to_have_text(["Later"])
        await expect(console.timeline.locator(".steer .content")).to_have_text(["Now"])


async def test_send_replaces_stop_and_shows_its_ways(open_console, chat, session_id):
    async with chat.run() as run:
        console = await open_console(session_id)
        ways = console.page.get_by_role("group", name="Ways to send")
        await expect(console.button("Stop")).to_be_visible()
        await console.box.fill("Hello")
        await expect(console.button("Stop")).to_be_hidden()
        await expect(ways).to_be_hidden()
        await console.button("Send").hover()
        await expect(ways.locator("b")).to_have_text(["Steer", "Queue", "Interrupt and send"])
        await expect(ways.locator("kbd")).to_have_text(["Enter", "Ctrl+Enter", "Alt+Enter"])
        await expect(ways).to_be_visible()
        await console.box.hover(position={"x": 5, "y": 5})
        await expect(ways).to_be_hidden()
        await console.tab_to(console.button("Send"))
        await expect(ways).to_be_visible()

        await console.button("Send").dblclick()  # The second click lands on Stop.
        await expect(console.timeline).to_contain_text("Waiting for the next tool boundary")
        assert [each.content for each in await run.pull()] == ["Hello"]

        phone = await open_console(session_id, **PHONE)
        await phone.box.fill("By touch")
        await phone.button("Ways to send").tap()
        await phone.page.get_by_role("button", name="Waits for a turn").tap()
        await expect(phone.queued).to_have_text(["By touch"])


async def test_it_says_why_a_steer_was_queued(open_console, chat, session_id):
    async with chat.run(steerable=False):
        console = await open_console(session_id)
        await console.send("Use Rust")
        await expect(console.notice).to_contain_text("Queued instead: this run does not take")
        await expect(console.queued).to_have_text(["Use Rust"])
        await expect(console.messages).to_have_count(0)
        await console.send("long " * 4000)
        await expect(console.notice).to_contain_text("Queued instead: it is too long")


async def test_enter_during_ime_composition_sends_nothing(open_console, chat, session_id):
    console = await open_console(session_id)
    devtools = await console.page.context.new_cdp_session(console.page)
    composition = {"text": "にほん", "selectionStart": 3, "selectionEnd": 3}
    await devtools.send("Input.imeSetComposition", composition)
    await devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    await devtools.send("Input.insertText", {"text": "日本"})
    await console.box.press("Shift+Enter")
    await console.page.keyboard.insert_text("語")
    await console.box.press("Enter")
    await expect(console.queued).to_have_count(1)
    assert [each.content for each in await chat.messages()] == ["日本\n語"]


async def test_a_failed_send_keeps_the_text(open_console, chat, session_id, settings):
    settings(max_per_session=1)
    await chat.enqueue("First")
    console = await open_console(session_id)
    await console.send("Second")
    await expect(console.notice).to_contain_text("Not sent. The queue is full.")
    await expect(console.box).to_have_value("Second")
    await console.reload()
    await expect(console.box).to_have_value("Second")


async def test_sending_again_after_a_lost_reply_sends_once(open_console, chat, session_id):
    async def lose_the_reply(route):
        await route.fetch()
        await route.abort()

    console = await open_console(session_id)
    await console.page.route("**/Enqueue", lose_the_reply)
    await console.send("Once")
    await expect(console.notice).to_contain_text("cannot be reached")
    await expect(console.box).to_have_value("Once")
    await console.page.unroute("**/Enqueue")
    await console.box.press("Enter")
    await console.send("Twice")
    await expect(console.queued).to_contain_text(["Twice"])
    assert [each.content for each in await chat.messages()] == ["Once\n\nTwice"]


async def test_a_late_stop_never_touches_the_next_run(open_console, chat, session_id):
    console = await open_console(session_id)
    stops = asyncio.Queue()
    await console.page.route("**/StopRun", stops.put)
    async with chat.run(on_stop="signal") as first:
        await console.button("Stop").click()
        answered_late = await stops.get()
        await console.button("Stop").click()
        arriving_late = await stops.get()
        reply = await answered_late.fetch()
        assert await first.wait_for_stop(20)

    async with chat.run() as second:
        await expect(console.runs).to_have_text(["Stopped", "Working"])
        async with console.page.expect_response("**/StopRun"):
            await answered_late.fulfill(response=reply)
        async with console.page.expect_response("**/StopRun"):
            await arriving_late.continue_()
        await console.send("Still there?")
        await expect(console.timeline).to_contain_text("Waiting for the next tool boundary")
        await expect(console.runs).to_have_text(["Stopped", "Working"])
        await expect(console.button("Stop")).to_be_enabled()
        assert not second.stopped
