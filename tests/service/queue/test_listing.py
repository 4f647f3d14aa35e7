from steerq.v1.message_pb2 import MESSAGE_STATE_CANCELLED, MESSAGE_STATE_QUEUED
from tests.service.queue.support import apart, deliver, refused


def pages(call, field, **request):
    found, token = [], ""
    while True:
        page = call(page_token=token, **request)
        found.append(list(getattr(page, field)))
        if not (token := page.next_page_token):
            return found


def test_messages_are_paged_in_the_order_of_admission(chat, wire, session_id):
    sent = apart(chat, *"abcde")
    chat.reorder(sent[::-1])
    chat.cancel(sent[1])

    def listed(**options):
        found = pages(wire.ListMessages, "messages", session_id=session_id, page_size=2, **options)
        return ["".join(message.payload.content for message in page) for page in found]

    assert listed() == ["ab", "cd", "e"]
    assert listed(newest_first=True) == ["ed", "cb", "a"]
    assert listed(states=[MESSAGE_STATE_QUEUED]) == ["ac", "de"]
    assert listed(states=[MESSAGE_STATE_QUEUED], newest_first=True) == ["ed", "ca"]
    assert listed(states=[MESSAGE_STATE_QUEUED, MESSAGE_STATE_CANCELLED]) == ["ab", "cd", "e"]


def test_messages_are_listed_by_run(chat, operator):
    apart(chat, "One", "Two", "Three")
    deliver(operator)
    (second,) = deliver(operator)
    assert [each.content for each in chat.messages(run_id=second.run_id)] == ["Two"]


def test_sessions_are_paged_by_id_and_a_prefix_is_taken_literally(sq, wire, session_id):
    ids = [session_id + end for end in ("%", "%a", "%é", "%😀", "_")]
    sq.enqueue_many([(each, "Hello") for each in reversed(ids)])
    found = pages(wire.ListSessions, "sessions", id_prefix=f"{session_id}%", page_size=2)
    assert [[each.session.id for each in page] for page in found] == [ids[:2], ids[2:4]]


def test_a_user_lists_the_sessions_that_it_may_use(sq, session_id):
    configs = {
        "member": {"owner": "bob", "members": ["alice"]},
        "open": {"owner": "bob", "members": ["*"]},
        "own": {"owner": "alice"},
        "ownerless": {"members": ["alice"]},
        "private": {"owner": "bob"},
    }
    for name, config in configs.items():
        sq.session(session_id + name).configure(**config)
    listed = [
        each.id.removeprefix(session_id) for each in sq.sessions(user="alice", prefix=session_id)
    ]
    assert listed == ["member", "open", "own"]


def test_a_summary_counts_what_waits(sq, chat, operator, session_id):
    held = chat.enqueue("Held").message
    chat.stop()
    chat.enqueue("Queued")
    with operator.run():
        chat.steer("Steer")
        (summary,) = sq.sessions(prefix=session_id, active_only=True)
    assert (summary.queued, summary.held, summary.steering, summary.parked) == (2, 1, 1, 0)
    assert summary.waiting_since == held.queued_at
    chat.clear()
    assert sq.sessions(prefix=session_id, active_only=True) == []


def test_a_read_creates_nothing(sq, operator, session_id):
    assert (operator.status().revision, operator.messages()) == (0, [])
    with refused("MESSAGE_NOT_FOUND"):
        operator.get(request_id="unknown")
    assert sq.sessions(prefix=session_id) == []


def test_configure_changes_only_what_it_names(operator):
    operator.configure(owner="alice", members=["bob"], task_id="task")
    config = operator.configure(members=["carol"], task_id="")
    assert (config.owner, config.members, config.task_id) == ("alice", ["carol"], None)
    assert (config.pool, operator.configure(pool="").pool) == ("default", "")
