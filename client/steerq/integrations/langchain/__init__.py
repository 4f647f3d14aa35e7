"""Steering for LangChain's `create_agent`, async or blocking.

agent = create_agent(model, tools, middleware=[SteeringMiddleware()], checkpointer=saver)

@steerable
async def handle(run):
    await run_agent(run, agent)
"""

from steerq.integrations._setup import needs

with needs("langchain", extra="langchain"):
    from steerq.integrations.langchain._middleware import SteeringMiddleware
    from steerq.integrations.langchain._runner import run_agent, run_agent_sync, steerable

__all__ = ["SteeringMiddleware", "run_agent", "run_agent_sync", "steerable"]
