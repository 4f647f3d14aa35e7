import importlib

import pytest

from tests.integrations.script import assert_valid

RIGS = {
    "pydantic_ai": ("rig_pydantic_ai", "PydanticAI"),
    "openai_agents": ("rig_openai_agents", "OpenAIAgents"),
    "langchain": ("rig_langchain", "LangChain"),
    "langchain_sync": ("rig_langchain", "BlockingLangChain"),
}
OFFLINE = {
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """The frameworks are imported only after this, and only by tests that use them."""
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture(scope="session")
def runtime_token(steerq_server):
    return steerq_server.create_token("adapter", "runtime")


@pytest.fixture(params=[f"{name}{mode}" for name in RIGS for mode in ("", "-streamed")])
async def rig(request, _offline, steerq_server, runtime_token, asq, session_id):
    """Each adapter in turn. Afterwards it checks what must hold whatever the test did."""
    name, _, streamed = request.param.partition("-")
    module, class_name = RIGS[name]
    kind = getattr(importlib.import_module(f"tests.integrations.{module}"), class_name)
    async with steerq_server.async_client(runtime_token) as runtime:
        with steerq_server.client(runtime_token) as blocking:
            client = blocking if name.endswith("_sync") else runtime
            rig = kind(asq.session(session_id), client, streams=bool(streamed))
            try:
                yield rig
                for history in (*rig.sent, *rig.subagent_script.sent):
                    assert_valid(history)
                kept = await rig.stored() if rig.durable else [*sum(rig.sent, [])]  # noqa: RUF017
                for message in await rig.chat.messages(state="delivered"):
                    assert any(line.startswith(f"user: {message.content}") for line in kept)
            finally:
                rig.close()
