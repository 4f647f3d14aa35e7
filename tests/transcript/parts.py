def text(words):
    return {"type": "text", "text": words}


def call(call_id, arguments=None):
    return {"type": "tool_call", "id": call_id, "name": "search", "arguments": arguments or {}}


def result(call_id, value="ok"):
    return {"type": "tool_result", "id": call_id, "result": value}


def steer(words, index=None, **more):
    return {"type": "steer", "steer": words, "id": words, "index": index, **more}


PLAN = {"name": "plan.png", "mime_type": "image/png", "uri": "https://example.com/plan.png"}
PLAN_LINE = "[Attached: plan.png, image/png, https://example.com/plan.png]"
