"""Stored parts for people to read."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from textwrap import indent

from steerq.transcript._parts import Part, is_steer, steer_text

_STEERED = "You (steered)"
_MARKUP = re.compile(r"[\\`*_\[\]<>#|~&$]|^[-+=]|(?<=\d)[.)](?=\s|$)")
_FENCE = re.compile(r"^( *)(`{3,}(?=[^`\n]*$)|~{3,})(.*)$", re.MULTILINE)


def text_of(parts: Sequence[Part]) -> str:
    """All that was said, steers included: for search, token counts, and "is it empty?"."""
    return "\n\n".join(text for _, text in _passages(parts, tools=False))


def hide_intermediate(parts: Sequence[Part]) -> list[Part]:
    """For display: drops reasoning, tool use and what led up to it. Steers and answers stay."""
    kept: list[Part] = []
    since_steer = 0
    for part in parts:
        if part["type"] == "tool_call":
            del kept[since_steer:]
        elif part["type"] not in ("tool_result", "reasoning"):
            kept.append(part)
        if is_steer(part):
            since_steer = len(kept)
    return kept


def to_text(parts: Sequence[Part], *, assistant: str = "Assistant", steered: str = _STEERED) -> str:
    """Plain text. Passages are indented under their labels, so none can pass for a label."""
    return "\n\n".join(
        f"{steered if is_user else assistant}:\n{indent(text, '  ')}"
        for is_user, text in _passages(parts, tools=True)
    )


def to_markdown(
    parts: Sequence[Part], *, assistant: str = "Assistant", steered: str = _STEERED
) -> str:
    """Markdown. The model's text is Markdown already; a steer's is quoted, and shows as typed."""
    return "\n\n".join(
        f"**{steered}**\n\n{_quote(text)}" if is_user else f"**{assistant}**\n\n{_close(text)}"
        for is_user, text in _passages(parts, tools=True)
    )


def _passages(parts: Sequence[Part], *, tools: bool) -> Iterator[tuple[bool, str]]:
    """Each steer, and each stretch of the model's output, with whether it is a steer."""
    for is_user, group in groupby(parts, is_steer):
        if is_user:
            yield from ((True, steer_text(part)) for part in group)
            continue
        paragraphs = [
            part["text"] if part["type"] == "text" else f"[Tool: {part['name']}]"
            for part in group
            if part["type"] == "text" or (tools and part["type"] == "tool_call")
        ]
        if text := "\n\n".join(each for each in paragraphs if each.strip()):
            yield False, text


def _quote(text: str) -> str:
    lines = []
    for line in text.splitlines():
        words = line.lstrip()
        margin = "&nbsp;" * len(line.removesuffix(words).expandtabs(4))
        # Two trailing spaces keep the line break.
        lines.append("> " + margin + _MARKUP.sub(r"\\\g<0>", words) + "  " if words else ">")
    return "\n".join(lines).rstrip(" ")


def _close(markdown: str) -> str:
    """Closes a code block that a steer cut short, which would swallow all that follows."""
    opening = margin = ""
    for spaces, fence, rest in _FENCE.findall(markdown):
        if not opening:
            opening, margin = fence, spaces
        elif fence.startswith(opening) and not rest.strip():
            opening = ""
    return f"{markdown}\n{margin}{opening}" if opening else markdown
