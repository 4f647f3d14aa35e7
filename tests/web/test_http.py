import base64
import gzip
import json
import math
import socket
import ssl
import struct
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
import trustme
from google.rpc.error_details_pb2 import ErrorInfo
from prometheus_client.parser import text_string_to_metric_families
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from steerq.v1 import queue_pb2, settings_pb2, steering_pb2

QUEUE = "/steerq.v1.QueueService"
SETTINGS = "/api/v1/system/message-queue/settings"
DEFAULTS = {"max_per_session": 10, "merge_enabled": True, "auto_merge_enabled": True}
END_OF_STREAM = 2


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def connect(server, **options):
    return httpx.Client(
        base_url=server.http_url,
        headers=bearer(server.token),
        timeout=30,
        trust_env=False,
        **options,
    )


@pytest.fixture(scope="module")
def http(steerq_server):
    with connect(steerq_server) as client:
        yield client


@pytest.fixture(scope="module")
def member(steerq_server):
    return bearer(steerq_server.create_token("alice", "user"))


def eventually():
    return Retrying(
        retry=retry_if_exception_type(AssertionError),
        stop=stop_after_delay(30),
        wait=wait_fixed(0.05),
        reraise=True,
    )


@contextmanager
def stream(http, method, *requests, **headers):
    """Gives the replies as (flags, JSON) pairs."""
    encoded = [json.dumps(each).encode() for each in requests]
    body = b"".join(struct.pack(">BI", 0, len(each)) + each for each in encoded)
    headers["content-type"] = "application/connect+json"

    def replies(response):
        buffer = b""
        for chunk in response.iter_bytes():
            buffer += chunk
            while len(buffer) >= 5 and len(buffer) >= (end := 5 + int.from_bytes(buffer[1:5])):
                yield buffer[0], json.loads(buffer[5:end])
                buffer = buffer[end:]

    with http.stream("POST", f"{QUEUE}/{method}", content=body, headers=headers) as response:
        yield replies(response)


def scrape(http):
    response = http.get("/metrics")
    assert response.status_code == 200
    families = text_string_to_metric_families(response.text)
    return {sample.name: sample.value for family in families for sample in family.samples}


@pytest.mark.parametrize(
    "content_type",
    ["application/json", "application/json; charset=UTF-8", "application/x-www-form-urlencoded"],
)
def test_json_from_curl_is_admitted_once(http, sq, session_id, content_type):
    request = {"session_id": session_id, "requestId": "r1", "payload": {"content": "你好 👋"}}
    body, headers = json.dumps(request, ensure_ascii=False), {"content-type": content_type}
    first, again = (http.post(f"{QUEUE}/Enqueue", content=body, headers=headers) for _ in "12")
    assert first.json()["message"]["state"] == "MESSAGE_STATE_QUEUED"
    assert again.json() == first.json()
    assert [each.content for each in sq.session(session_id).status().queue] == ["你好 👋"]


def test_binary_protobuf_is_served(http, session_id):
    request = queue_pb2.EnqueueRequest(session_id=session_id, payload={"content": "Hello"})
    headers = {"content-type": "application/proto"}
    response = http.post(f"{QUEUE}/Enqueue", content=request.SerializeToString(), headers=headers)
    assert queue_pb2.EnqueueResponse.FromString(response.content).message.payload.content == "Hello"
    response = http.post(f"{QUEUE}/Enqueue", content=b"\xff", headers=headers)
    assert response.headers["steerq-reason"] == "INVALID_ARGUMENT"


def test_every_unary_rpc_is_served_and_needs_a_token(http):
    paths = [
        f"/{service.full_name}/{method.name}"
        for module in (queue_pb2, steering_pb2, settings_pb2)
        for service in module.DESCRIPTOR.services_by_name.values()
        for method in service.methods
        if not (method.client_streaming or method.server_streaming)
    ]
    replies = [http.post(path, json={}, headers=bearer("wrong")) for path in paths]
    refusals = {(each.status_code, each.headers["steerq-reason"]) for each in replies}
    assert refusals == {(401, "UNAUTHENTICATED")}


def test_an_error_has_its_reason_and_figures(http, sq, session_id, settings):
    settings(max_per_session=1)
    sq.session(session_id).enqueue("First")
    request = {"sessionId": session_id, "payload": {"content": "Second"}}
    response = http.post(f"{QUEUE}/Enqueue", json=request)
    assert (response.status_code, response.headers["steerq-reason"]) == (429, "QUEUE_FULL")
    assert response.json()["code"] == "resource_exhausted"
    (detail,) = response.json()["details"]
    info = ErrorInfo.FromString(base64.b64decode(detail["value"] + "=="))
    assert (detail["type"], info.reason) == ("google.rpc.ErrorInfo", "QUEUE_FULL")
    assert detail["debug"]["metadata"]["limit"] == info.metadata["limit"] == "1"


def test_a_user_cannot_read_anothers_session(http, sq, session_id, member):
    sq.session(session_id, user="bob").enqueue("Private")
    response = http.post(f"{QUEUE}/GetSession", json={"sessionId": session_id}, headers=member)
    assert response.status_code == 403


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "line 1"),
        (b"[]", "JSON object"),
        (b'{"sesionId": "a"}', "sesionId"),
        (b'{"sessionId": 5}', "sessionId"),
        (b'{"sessionId": "\\ud800"}', "surrogate"),
        (b'{"\\ud800": 1}', "EnqueueRequest"),
        (b'{"payload": 5}', "payload"),
        (b'{"sessionId": "\xff"}', "utf-8"),
        pytest.param(b"[" * 100_000, "recursion", id="deep"),
    ],
)
def test_malformed_json_is_refused_with_its_cause(http, body, cause):
    response = http.post(f"{QUEUE}/Enqueue", content=body)
    assert (response.status_code, response.headers["steerq-reason"]) == (400, "INVALID_ARGUMENT")
    assert cause in response.json()["message"]


def test_request_bodies_are_bounded(http):
    chunks = [b" " * 2**20] * 9
    declared = http.post(f"{QUEUE}/Enqueue", content=b"".join(chunks))
    assert (declared.status_code, declared.headers["steerq-reason"]) == (400, "LIMIT_EXCEEDED")
    assert http.post(f"{QUEUE}/Enqueue", content=iter(chunks)).status_code == 429
    assert http.patch(SETTINGS, content=iter(chunks)).json()["reason"] == "LIMIT_EXCEEDED"


def test_a_wrong_content_type_or_path_is_named(http):
    response = http.post(f"{QUEUE}/Watch", json={})
    assert response.status_code == 415
    assert "application/connect+json" in response.json()["message"]
    assert http.post(f"{QUEUE}/Nothing", json={}).status_code == 404


def test_watch_streams_events_until_the_caller_leaves(start_server):
    server = start_server()
    with connect(server) as http, server.client() as sq:
        with stream(http, "Watch", {"cursors": [{"sessionId": "chat"}]}) as replies:
            assert "snapshot" in next(replies)[1]["updates"][0]
            sq.session("chat").enqueue("Hello")
            (update,) = next(replies)[1]["updates"]
            assert update["event"]["kind"] == "EVENT_KIND_MESSAGE_QUEUED"
            assert scrape(http)["steerq_streams"] == 1
        for attempt in eventually():
            with attempt:
                assert scrape(http)["steerq_streams"] == 0

        with stream(http, "Watch", {"cursors": [{"sessionId": "chat"}]}) as replies:
            next(replies)
            server.stop()
            flags, end = next(replies)
    assert (flags, end["metadata"]) == (END_OF_STREAM, {"steerq-reason": ["UNAVAILABLE"]})
    assert server.token not in server.log
    assert '"error"' not in server.log


def test_an_attachment_goes_up_and_comes_down(http, session_id):
    data = bytes(range(256)) * 4096
    header = {"header": {"sessionId": session_id, "name": "a.bin", "sizeBytes": len(data) * 9}}
    chunk = {"chunk": base64.b64encode(data).decode()}
    with stream(http, "UploadAttachment", header, *[chunk] * 9) as replies:
        request = {"sessionId": session_id, "uploadId": next(replies)[1]["attachment"]["uploadId"]}
    with stream(http, "DownloadAttachment", request) as replies:
        assert b"".join(base64.b64decode(each.get("chunk", "")) for _, each in replies) == data * 9
    with stream(http, "DownloadAttachment", request, **bearer("wrong")) as replies:
        assert next(replies)[1]["error"]["code"] == "unauthenticated"


def test_patch_changes_only_what_it_names(http, member, settings):
    assert http.get(SETTINGS, headers=member).json() == {
        "settings": DEFAULTS,
        "effective": DEFAULTS | {"source": "default", "locked": False},
    }
    http.patch(SETTINGS, json={"auto_merge_enabled": False})
    response = http.patch(SETTINGS, json={"max_per_session": 0})
    saved = {"max_per_session": 0, "merge_enabled": True, "auto_merge_enabled": False}
    assert response.json() == http.get(SETTINGS).json()
    assert response.json() == {
        "settings": saved,
        "effective": saved | {"source": "setting", "locked": False},
    }


@pytest.mark.parametrize(
    "body",
    [
        *(f'{{"max_per_session": {value}}}' for value in ('"5"', "true", -1, 1.5, "null", 2**31)),
        '{"merge_enabled": 0}',
        '{"auto_merge_enabled": "false"}',
        '{"merge_enabled": false, "locked": true}',
        "[]",
        "",
    ],
)
def test_a_bad_setting_is_400_and_saves_nothing(http, body):
    assert http.patch(SETTINGS, content=body).status_code == 400
    assert http.get(SETTINGS).json()["settings"] == DEFAULTS


def test_only_an_admin_changes_settings(http, member):
    change = {"merge_enabled": False}
    assert http.get(SETTINGS, headers={"authorization": ""}).status_code == 401
    assert http.patch(SETTINGS, json=change, headers=bearer("wrong")).status_code == 401
    assert http.patch(SETTINGS, json=change, headers=member).status_code == 403


def test_tls_and_a_locked_capacity(start_server, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    server = start_server(
        tls_cert=tmp_path / "cert.pem", tls_key=tmp_path / "key.pem", max_per_session=3
    )
    assert server.http_url.startswith("https://")
    with connect(server, verify=context) as http:
        refused = http.patch(SETTINGS, json={"max_per_session": 5, "merge_enabled": False})
        assert (refused.status_code, refused.json()["reason"]) == (409, "SETTING_LOCKED")
        saved = DEFAULTS | {"auto_merge_enabled": False}
        assert http.patch(SETTINGS, json={"auto_merge_enabled": False}).json() == {
            "settings": saved,
            "effective": saved | {"max_per_session": 3, "source": "environment", "locked": True},
        }


def test_metrics_count_and_name_no_session(http, sq, session_id, member):
    before = scrape(http)
    sq.session(session_id).enqueue("One")
    sq.session(session_id).steer("Two")
    after = scrape(http)
    assert after["steerq_admissions_total"] == before["steerq_admissions_total"] + 2
    assert after["steerq_folds_total"] == before["steerq_folds_total"] + 1
    assert after["steerq_oldest_waiting_message_seconds"] > 0
    text = http.get("/metrics").text
    assert 'steerq_degrades_total{reason="NO_ACTIVE_RUN"}' in text
    assert session_id not in text
    assert http.get("/metrics", headers=member).status_code == 403
    assert http.get("/metrics", headers={"authorization": ""}).status_code == 401


def test_in_an_outage_health_fails_and_metrics_go_on(start_server, steerq_postgres):
    server = start_server(lease="1s")
    unseen = bearer(server.create_token("other", "service"))
    name = server.database.sql("SELECT current_database()")[0][0]
    with connect(server) as http:
        assert http.get("/healthz", headers={"authorization": ""}).status_code == 200
        scrape(http)
        steerq_postgres.sql(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        steerq_postgres.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = $1", name
        )
        for attempt in eventually():
            with attempt:
                assert http.get("/healthz").status_code == 503
                # By now other calls no longer take the token on trust.
                assert http.post("/steerq.v1.SettingsService/GetCaller").status_code == 503
        assert math.isnan(scrape(http)["steerq_oldest_waiting_message_seconds"])
        assert http.get("/metrics", headers=unseen).status_code == 503


def test_a_port_in_use_is_refused_before_the_database_is_touched(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        environment = {
            "STEERQ_LISTEN": "127.0.0.1:0",
            "STEERQ_HTTP_LISTEN": f"127.0.0.1:{taken.getsockname()[1]}",
            "STEERQ_DATA_DIR": str(tmp_path / "data"),
            "STEERQ_PROFILE": str(tmp_path / "profile.json"),
        }
        command = [sys.executable, "-m", "steerq_server", "serve"]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=50, check=False
        )
    assert result.returncode != 0
    assert "--http-listen" in result.stderr
    assert not (tmp_path / "data").exists()


def test_a_request_may_be_compressed_and_a_reply_never_is(http, session_id):
    text = "long " * 20_000
    body = json.dumps({"sessionId": session_id, "payload": {"content": text}}).encode()
    headers = {"content-type": "application/json", "content-encoding": "gzip"}
    response = http.post(f"{QUEUE}/Enqueue", content=gzip.compress(body), headers=headers)
    assert "gzip" in response.request.headers["accept-encoding"]
    assert response.headers.get("content-encoding", "identity") == "identity"
    assert response.json()["message"]["payload"]["content"] == text


@pytest.mark.parametrize("levels", [17, 40, 90, 200])
def test_metadata_that_is_too_deep_is_refused_at_any_depth(http, session_id, levels):
    metadata = json.loads('{"a":' * levels + "1" + "}" * levels)
    request = {"sessionId": session_id, "payload": {"content": "deep", "metadata": metadata}}
    response = http.post(f"{QUEUE}/Enqueue", json=request)
    assert response.headers["steerq-reason"] in ("LIMIT_EXCEEDED", "INVALID_ARGUMENT")
