import asyncio
import json
import socket
from contextlib import asynccontextmanager
from uuid import uuid4

import httpx
import pytest
import uvicorn

from client.examples.chat.agent import scripted_model
from client.examples.chat.app import POOL, create_app
from client.examples.chat.store import Exchange, Store


class Page:
    """What the browser does, for one chat."""

    def __init__(self, http, chat_id):
        self.http, self.id = http, chat_id

    async def post(self, action, **body):
        response = await self.http.post(f"/chats/{self.id}/{action}", json=body)
        return response.raise_for_status().json()

    async def enter(self, text):
        return (await self.post("messages", text=text, request_id=uuid4().hex))["message"]

    async def reload(self):
        return (await self.http.get(f"/chats/{self.id}")).raise_for_status().json()

    async def until(self, wanted):
        async with self.http.stream("GET", f"/chats/{self.id}/live") as response:
            lines = response.aiter_lines()
            async for line in lines:
                if line and wanted(view := json.loads(line.removeprefix("data: "))):
                    await lines.aclose()
                    return view
        raise AssertionError("The stream ended.")


def kinds(view):
    return [part["type"] for exchange in view["exchanges"] for part in exchange["parts"]]


def in_tool(view):
    return view["run"] and kinds(view)[-1:] == ["tool_call"]


def paused(view):
    return view["run"] and view["run"]["state"] == "paused"


def answered(view):
    return not view["run"] and kinds(view)[-1:] == ["text"]


def said(request):
    return [(message["role"], message["content"]) for message in request]


@pytest.fixture
def requests():
    """What the model was sent."""
    return []


@pytest.fixture
def backend(example_environment, tmp_path, requests):
    async def model(messages):
        requests.append(messages)
        return await scripted_model(messages)

    @asynccontextmanager
    async def start(chat_id=None):
        app = create_app(str(tmp_path / "chat.sqlite3"), model)
        server = uvicorn.Server(uvicorn.Config(app, ws="none", lifespan="on", log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            serving = asyncio.create_task(server.serve([listener]))
            try:
                async with httpx.AsyncClient(base_url=url, timeout=40, trust_env=False) as http:
                    yield Page(http, chat_id or (await http.post("/chats")).json()["id"])
            finally:
                server.should_exit = True
                await serving

    return start


async def test_enter_steers_a_working_agent_and_a_reload_shows_the_same(backend, requests, asq):
    async with backend() as page:
        assert "<textarea" in (await page.http.get("/")).text
        assert (await page.enter("Fix the bug"))["state"] == "queued"
        await page.until(in_tool)
        steer = await page.enter("テストも <b>追加</b>")
        live = await page.until(answered)
    async with backend(page.id) as page:
        assert await page.reload() == live

    assert steer["state"] == "steering"
    assert kinds(live) == ["text", "tool_call", "tool_result", "steer", "text"]
    assert said(requests[-1]) == [
        ("user", "Fix the bug"),
        ("assistant", "On it."),
        ("tool", "The tests pass."),
        ("user", "テストも <b>追加</b>"),
    ]
    delivered = await asq.session(page.id).get(steer["id"])
    assert (delivered.state, delivered.index) == ("delivered", 3)


async def test_a_stop_in_a_tool_leaves_a_history_that_the_model_accepts(backend, requests):
    async with backend() as page:
        await page.enter("Fix the bug")
        working = await page.until(in_tool)
        await page.post("stop", run_id=working["run"]["id"])
        await page.until(lambda view: not view["run"])
        await page.enter("Never mind")
        await page.until(answered)

    assert said(requests[-1])[2:] == [
        ("tool", "The call was interrupted before it returned."),
        ("user", "Never mind"),
    ]


@pytest.mark.parametrize(
    ("approved", "result"), [(True, "Deployed."), (False, "The deployment was declined.")]
)
async def test_an_approval_outlasts_a_restart_and_a_double_click(
    backend, requests, approved, result
):
    async with backend() as page:
        await page.enter("Deploy it")
        run = (await page.until(paused))["run"]
    async with backend(page.id) as page:
        call_id = run["pause_metadata"]["call"]["id"]
        for _ in range(2):
            await page.post("approval", run_id=run["id"], call_id=call_id, approved=approved)
        done = await page.until(answered)

    assert kinds(done) == ["text", "tool_call", "tool_result", "text"]
    assert said(requests[-1]) == [("user", "Deploy it"), ("assistant", "On it."), ("tool", result)]


async def test_an_answer_to_another_call_approves_nothing(backend):
    async with backend() as page:
        await page.enter("Deploy it")
        run = (await page.until(paused))["run"]
        await page.post("approval", run_id=run["id"], call_id="an-earlier-call", approved=True)
        again = await page.until(lambda view: paused(view) and not view["run"]["resume_offered"])
    assert kinds(again) == ["text", "tool_call"]


async def test_a_message_that_was_stored_before_a_crash_is_not_repeated(
    backend, requests, asq, session_id, tmp_path
):
    await asq.session(session_id).configure(owner="alice", pool=POOL)
    sent = await asq.session(session_id, user="alice").enqueue("Deploy it")
    store = Store(str(tmp_path / "chat.sqlite3"))
    store.save(session_id, Exchange("the-lost-run", {sent.message.id: "Deploy it"}))
    store.close()
    async with backend(session_id) as page:
        await page.until(paused)
    assert said(requests[-1]) == [("user", "Deploy it")]


async def test_another_users_chat_is_closed(backend, asq, session_id):
    await asq.session(session_id).configure(owner="bob")
    body = {"text": "Hi", "request_id": "1", "run_id": "r", "call_id": "c", "approved": True}
    async with backend(session_id) as page:
        path = f"/chats/{session_id}"
        responses = [await page.http.get(path + action) for action in ("", "/live")]
        actions = ("messages", "stop", "approval")
        responses += [await page.http.post(f"{path}/{action}", json=body) for action in actions]
    assert [response.status_code for response in responses] == [403] * 5
