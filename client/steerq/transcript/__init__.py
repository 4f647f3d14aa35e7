"""Steers in a response that an app stores as a list of content parts.

Parts are plain JSON, and nothing here calls the service or a model:

    {"type": "text", "text": "Looking."}
    {"type": "reasoning", "text": "...", "signature": "..."}
    {"type": "tool_call", "id": "c1", "name": "search", "arguments": {"for": "bugs"}}
    {"type": "tool_result", "id": "c1", "result": "None found.", "is_error": False}
    {"type": "steer", "steer": "Use TypeScript", "id": "...", "index": 4, "attachments": []}

A part of any other type keeps its place, and is neither replayed nor exported.
"""

from steerq.transcript._export import hide_intermediate, text_of, to_markdown, to_text
from steerq.transcript._mid_task import mid_task_block, with_mid_task_block
from steerq.transcript._parts import IndexOffset, Part, append_steer, splice, steer_part
from steerq.transcript._replay import to_anthropic, to_openai

__all__ = [
    "IndexOffset",
    "Part",
    "append_steer",
    "hide_intermediate",
    "mid_task_block",
    "splice",
    "steer_part",
    "text_of",
    "to_anthropic",
    "to_markdown",
    "to_openai",
    "to_text",
    "with_mid_task_block",
]
