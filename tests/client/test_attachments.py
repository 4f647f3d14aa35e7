import io
import os
import random

import pytest

import steerq

DATA = random.Random(1).randbytes(700_000)


async def test_each_kind_of_attachment_is_sent_and_fetched(chat, tmp_path):
    path = tmp_path / "plan é.png"
    path.write_bytes(DATA)
    staged = await chat.upload(steerq.File(b"a,b", name="table.csv"))
    given = [path, str(path), b"", staged, "https://example.com/a%20b.pdf?v=1"]
    attachments = (await chat.enqueue(attachments=given)).message.attachments
    assert [(each.name, each.mime_type, each.size_bytes) for each in attachments] == [
        ("plan é.png", "image/png", len(DATA)),
        ("plan é.png", "image/png", len(DATA)),
        ("attachment", "application/octet-stream", 0),
        ("table.csv", "text/csv", 3),
        ("a b.pdf", "application/pdf", 0),
    ]
    assert [await chat.download(each) for each in attachments[:4]] == [DATA, DATA, b"", b"a,b"]
    with pytest.raises(steerq.InvalidArgument, match="uri"):
        await chat.download(attachments[4])


async def test_a_pipe_is_read_whole(chat):
    reading, writing = os.pipe()
    os.write(writing, b"piped")
    os.close(writing)
    attachment = await chat.upload(f"/dev/fd/{reading}")
    os.close(reading)
    assert await chat.download(attachment) == b"piped"


async def test_progress_is_reported_both_ways(chat):
    up, down = [], []
    sent = await chat.enqueue(attachments=[DATA], progress=lambda *report: up.append(report))
    file = io.BytesIO()
    attachment = sent.message.attachments[0]
    await chat.download_to(attachment, file, progress=lambda *report: down.append(report))
    assert file.getvalue() == DATA
    assert len(up) > 1
    assert up[-1] == down[-1] == ("attachment", len(DATA), len(DATA))


async def test_a_download_replaces_its_path_only_when_whole(chat, tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"before")
    with pytest.raises(steerq.SteerqError):
        await chat.download_to("unknown", path)
    assert path.read_bytes() == b"before"
    await chat.download_to(await chat.upload(DATA), path)
    assert path.read_bytes() == DATA
    assert list(tmp_path.iterdir()) == [path]


async def test_an_exception_from_the_progress_callback_reaches_the_caller(chat):
    with pytest.raises(ZeroDivisionError):
        await chat.enqueue(attachments=[DATA], progress=lambda *_: 1 / 0)
    assert await chat.messages() == []


async def test_a_large_upload_that_is_refused_at_its_header_says_why(client, chat):
    await chat.configure(owner="alice")
    for _ in range(5):
        with pytest.raises(steerq.PermissionDenied):
            await client.session(chat.id, user="mallory").upload(bytes(20_000_000))


async def test_a_file_over_the_limit_is_refused_unread(chat, tmp_path):
    path = tmp_path / "huge"
    with path.open("wb") as file:
        file.truncate(100 * 2**20 + 1)
    with pytest.raises(steerq.InvalidArgument) as caught:
        await chat.upload(path, progress=lambda *_: pytest.fail("It was read."))
    assert caught.value.reason == "LIMIT_EXCEEDED"


async def test_transfers_survive_a_broken_connection(proxy, steerq_server, session_id):
    data = random.Random(2).randbytes(24_000_000)
    cuts = []

    def cut_once(*_):
        if not cuts:
            cuts.append(proxy.cut())

    async with steerq.AsyncClient(proxy.address, token=steerq_server.token) as client:
        chat = client.session(session_id)
        attachment = await chat.upload(data, progress=cut_once)
        cuts.clear()
        assert await chat.download(attachment, progress=cut_once) == data
