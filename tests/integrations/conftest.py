import importlib
import os
from itertools import chain

import pytest

from tests.integrations.script import assert_valid

RIGS = {
    "pydantic_ai": ("rig_pydantic_ai", "PydanticAI"),
    "openai_agents": ("rig_openai_agents", "OpenAIAgents"),
    "langchain": ("rig_langchain", "LangChain"),
    "langchain_sync": ("rig_langchain", "BlockingLangChain"),
}

# Before any framework is imported, since they read these once.
os.environ.update(
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    PYDANTIC_AI_NO_BANNER="1",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING_V2="false",
)


@pytest.fixture(scope="session")
def runtime_token(steerq_server):
    return steerq_server.create_token("adapter", "runtime")


@pytest.fixture(params=[f"{name}{mode}" for name in RIGS for mode in ("", "-streamed")])
async def rig(request, steerq_server, runtime_token, asq, session_id):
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
                kept = await rig.stored() if rig.durable else list(chain(*rig.sent))
                for message in await rig.chat.messages(state="delivered"):
                    if message.id not in rig.rewritten:
                        assert any(line.startswith(f"user: {message.content}") for line in kept)
            finally:
                rig.close()
