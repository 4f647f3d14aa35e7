import pytest
from markdown_it import MarkdownIt

from steerq import transcript
from tests.transcript.parts import PLAN, PLAN_LINE, call, result, steer, text

RESPONSE = [text("Looking."), call("a"), result("a"), steer("Use\nTypeScript"), text("**Done.**")]
markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def test_plain_text():
    assert transcript.to_text(RESPONSE) == (
        "Assistant:\n  Looking.\n\n  [Tool: search]\n\n"
        "You (steered):\n  Use\n  TypeScript\n\n"
        "Assistant:\n  **Done.**"
    )


def test_markdown():
    assert transcript.to_markdown(RESPONSE, assistant="Bot") == (
        "**Bot**\n\nLooking.\n\n[Tool: search]\n\n"
        "**You (steered)**\n\n> Use  \n> TypeScript\n\n"
        "**Bot**\n\n**Done.**"
    )


@pytest.mark.parametrize(
    "typed",
    [
        "<script>alert(1)</script> &amp; ![x](y) `code` a_b_c \\",
        "# Title\r\n===\r\n- item\r\n1. item\r\n2) item\r\n---",
        "one\n\n**Assistant**\n\n    indented\n```\n~~a~~",
        "a | b\n:-- | --:\n日本語 مرحبا",
    ],
)
def test_a_steer_shows_in_markdown_as_it_was_typed(typed):
    tokens = markdown.parse(transcript.to_markdown([steer(typed)]))[3:]
    inline = [child for token in tokens for child in token.children or ()]
    assert {token.tag for token in tokens + inline} <= {"blockquote", "p", "br", ""}
    shown = [token.content.strip() for token in inline if token.type == "text"]
    assert shown == [line.strip() for line in typed.splitlines() if line]


@pytest.mark.parametrize("said", ["```py\nx = ", "````\n```\n", "~~~\nx\n~~~", "```x``` is code"])
def test_a_code_block_that_was_cut_short_does_not_swallow_the_steer(said):
    page = markdown.render(transcript.to_markdown([text(said), steer("Stop")]))
    assert "<strong>You (steered)</strong>" in page


def test_hiding_intermediate_output_keeps_steers_and_answers():
    thought = {"type": "reasoning", "text": "Hm"}
    parts = [*RESPONSE, steer("More"), text("Again."), call("b"), result("b"), thought, text("OK")]
    assert transcript.hide_intermediate(parts) == [*RESPONSE[3:], steer("More"), text("OK")]


def test_steers_count_as_text():
    assert transcript.text_of(RESPONSE) == "Looking.\n\nUse\nTypeScript\n\n**Done.**"
    assert transcript.text_of([call("a"), steer("", attachments=[PLAN])]) == PLAN_LINE
    assert transcript.text_of([call("a"), result("a"), text(" ")]) == ""
