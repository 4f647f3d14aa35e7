"""Adapters for agent frameworks: `pydantic_ai`, `openai_agents` and `langchain`.

Each needs its framework installed, and has the same two names: `steerable`, which declares what a
handler can do, and `run_agent`, which takes the place of the framework's own call.
"""
