from hashlib import sha256
from random import Random

import pytest

from steerq import Agent, Attachment, File
from tests.service.queue.support import KIB, eventually, refused, rows


@pytest.mark.parametrize("size", [0, 1, 512 * KIB, 512 * KIB + 1])
def test_an_upload_comes_back_intact(chat, size):
    data = Random(size).randbytes(size)
    (attachment,) = chat.enqueue(attachments=[File(data, name="план.png")]).message.attachments
    assert (attachment.name, attachment.mime_type) == ("план.png", "image/png")
    assert (attachment.size_bytes, attachment.sha256) == (size, sha256(data).hexdigest())
    assert chat.download(attachment) == data


def test_an_uploads_size_and_digest_cannot_be_misstated(chat):
    staged = chat.upload(b"bytes")
    claim = Attachment(upload_id=staged.upload_id, size_bytes=1, sha256="forged")
    assert chat.enqueue(attachments=[claim]).message.attachments == [staged]


def test_an_upload_is_staged_for_one_session_and_one_uploader(sq, chat, operator, session_id):
    operator.configure(owner="alice", members=["bob"])
    staged = chat.upload(b"bytes")
    bob = sq.session(session_id, user="bob")
    for other in (bob, operator, sq.session(f"{session_id}-2", user="alice")):
        with refused("ATTACHMENT_UNAVAILABLE"):
            other.enqueue(attachments=[staged])
        with refused("ATTACHMENT_UNAVAILABLE"):
            other.download(staged)
    assert chat.download(staged) == b"bytes"
    chat.enqueue(attachments=[staged])
    assert bob.download(staged) == b"bytes"
    with refused("ATTACHMENT_UNAVAILABLE"):
        sq.session(session_id, agent=Agent("task")).download(staged)


def test_an_edit_claims_its_uploads(chat, operator):
    edited = chat.edit(chat.enqueue("Text").message, attachments=[b"bytes"])
    assert operator.download(edited.attachments[0]) == b"bytes"


@pytest.mark.parametrize("sent", [b"shor", b"longer"])
def test_an_upload_of_another_size_than_it_declared_leaves_nothing(
    steerq_server, wire, session_id, sent
):
    with refused("INVALID_ARGUMENT"):
        wire.upload([bytes(512 * KIB), sent], session_id=session_id, size_bytes=512 * KIB + 5)
    assert rows(steerq_server, session_id, ["uploads", "chunks"]) == []


def test_an_upload_that_is_broken_off_frees_its_quota(steerq_server, wire, session_id):
    def chunks():
        yield b"half"
        eventually(lambda: rows(steerq_server, session_id, ["uploads"]))
        wire.channel.close()

    with refused("CANCELLED"):
        wire.upload(chunks(), session_id=session_id, size_bytes=8)
    eventually(lambda: not rows(steerq_server, session_id, ["uploads"]))


def test_deleting_a_session_refuses_an_upload_under_way(steerq_server, wire, operator, session_id):
    def chunks():
        eventually(lambda: rows(steerq_server, session_id, ["uploads"]))
        operator.delete()
        eventually(lambda: not rows(steerq_server, session_id, ["uploads"]))
        yield b"late"

    with refused("SESSION_DELETED"):
        wire.upload(chunks(), session_id=session_id, size_bytes=4)
