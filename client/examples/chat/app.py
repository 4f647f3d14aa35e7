"""The chat's HTTP API. With a server up, in client/examples:

uvicorn --factory chat.app:create_app --timeout-graceful-shutdown 1
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any
from uuid import uuid4

from fastapi import APIRouter, Body, Depends, FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse

import steerq

from .agent import Agent, Model, scripted_model
from .store import Store

POOL = "example-chat"
HTTP_STATUS = {
    steerq.InvalidArgument: 400,
    steerq.PermissionDenied: 403,
    steerq.Conflict: 409,
    steerq.QueueFull: 429,
}

routes = APIRouter()


def current_user() -> str:
    """Your app's login goes here. steerq then keeps each user to their own chats."""
    return "alice"


User = Annotated[str, Depends(current_user)]
Text = Annotated[str, Body(embed=True)]


async def open_chat(chat_id: str, user: User, request: Request) -> steerq.AsyncSession:
    sq: steerq.AsyncClient = request.state.sq
    return sq.session(chat_id, user=user)


Chat = Annotated[steerq.AsyncSession, Depends(open_chat)]


def view(status: steerq.Status, store: Store) -> dict[str, Any]:
    """All that the page shows. A live page and a reloaded one both draw from this."""
    return {
        "exchanges": [asdict(each) for each in store.load(status.id)],
        "run": status.run and status.run.to_dict(),
        "waiting": [each.to_dict() for each in (*status.steers, *status.queue)],
    }


@routes.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@routes.post("/chats")
async def create_chat(user: User, request: Request) -> dict[str, str]:
    chat_id = f"chat-{uuid4()}"
    await request.state.sq.session(chat_id).configure(owner=user, pool=POOL)
    return {"id": chat_id}


@routes.get("/chats/{chat_id}")
async def read_chat(chat: Chat, request: Request) -> dict[str, Any]:
    return view(await chat.status(), request.state.store)


@routes.get("/chats/{chat_id}/live")
async def follow_chat(chat: Chat, request: Request) -> StreamingResponse:
    await chat.status()  # Refuses a stranger while an HTTP status can still be sent.
    store: Store = request.state.store
    changed = asyncio.Event()

    async def relay(watch: steerq.AsyncWatch) -> None:
        try:
            async for _ in watch:
                changed.set()
        finally:
            changed.set()

    async def views() -> AsyncIterator[str]:
        async with chat.watch() as watch:
            relaying = asyncio.create_task(relay(watch))
            store.listeners[changed.set] = chat.id
            try:
                while await changed.wait() and not relaying.done():
                    changed.clear()
                    yield f"data: {json.dumps(view(watch.status, store))}\n\n"
            finally:
                del store.listeners[changed.set]
                relaying.cancel()

    return StreamingResponse(views(), media_type="text/event-stream")


@routes.post("/chats/{chat_id}/messages")
async def send(chat: Chat, text: Text, request_id: Text) -> dict[str, Any]:
    """What Enter does: steers a live run, and otherwise queues a turn."""
    return (await chat.send(text, request_id=request_id)).to_dict()


@routes.post("/chats/{chat_id}/stop")
async def stop(chat: Chat, run_id: Text) -> None:
    await chat.stop(run_id)


@routes.post("/chats/{chat_id}/approval")
async def answer(
    chat: Chat, run_id: Text, call_id: Text, approved: Annotated[bool, Body()], request: Request
) -> None:
    await chat.status()  # Only the operator may resume a run, so check the user's access first.
    operator = request.state.sq.session(chat.id)
    decision = {"call_id": call_id, "approved": approved}
    await operator.approve(run_id, decision, request_id=f"approval-{call_id}")


async def refuse(_: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, steerq.SteerqError)
    body = {"reason": error.reason, "message": error.message}
    return JSONResponse(body, HTTP_STATUS.get(type(error), 503))


def create_app(database: str = "chat.sqlite3", model: Model = scripted_model) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        store, closing = Store(database), asyncio.Event()
        async with steerq.AsyncClient(fail_fast=True) as sq, asyncio.TaskGroup() as tasks:
            await sq.whoami()  # Without a server or a valid token, do not start.
            tasks.create_task(sq.serve(Agent(store, model), pool=POOL, until=closing, grace=5))
            yield {"sq": sq, "store": store}
            closing.set()
        store.close()

    app = FastAPI(lifespan=lifespan, exception_handlers={steerq.SteerqError: refuse})
    app.include_router(routes)
    return app
