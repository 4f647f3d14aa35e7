"""Finding the server: arguments, the environment, the profile, and TLS."""

import os
import socket
import stat
import subprocess
import sys

import pytest
import trustme

import steerq
from steerq import profile
from steerq._endpoint import resolve

PEM = "-----BEGIN CERTIFICATE-----\n"


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch, tmp_path):
    for name in ("ADDRESS", "TOKEN", "CA", "PLAINTEXT"):
        monkeypatch.delenv(f"STEERQ_{name}", raising=False)
    monkeypatch.setenv("STEERQ_PROFILE", str(tmp_path / "config" / "profile.json"))


@pytest.fixture
def unused_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_a_profile_is_saved_for_its_user_alone_and_read_back():
    assert profile.load() is None
    saved = profile.Profile("127.0.0.1:1", "s3cret", "http://127.0.0.1:2")
    profile.save(profile.Profile("127.0.0.1:9", "older"))
    profile.save(saved)
    assert profile.load() == saved
    assert stat.S_IMODE(profile.path().stat().st_mode) == 0o600
    assert list(profile.path().parent.iterdir()) == [profile.path()]
    assert "s3cret" not in repr(saved) + repr(steerq.Client()) + repr(steerq.AsyncClient())


def test_the_profile_lives_in_the_configuration_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("STEERQ_PROFILE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert profile.path() == tmp_path / "steerq" / "profile.json"


@pytest.mark.parametrize("text", ["", "[]", '{"address": "a"}', '{"address": 1, "token": "t"}'])
def test_a_damaged_profile_is_named(text):
    profile.path().parent.mkdir()
    profile.path().write_text(text)
    with pytest.raises(steerq.InvalidArgument, match=r"profile\.json"):
        steerq.Client()


async def test_the_profile_is_all_that_a_client_needs(connect, steerq_server):
    token = steerq_server.create_token("worker", "runtime")
    profile.save(profile.Profile(steerq_server.address, token))
    assert await connect(None, None).whoami() == steerq.Identity(
        "default", "worker", "runtime", False
    )


def test_the_profiles_token_goes_to_no_other_address(monkeypatch):
    profile.save(profile.Profile("127.0.0.1:7477", "s3cret"))
    assert resolve("http://127.0.0.1:7477/", None, None, None).token == "s3cret"
    with pytest.raises(steerq.Unauthenticated, match=r"No token for 127\.0\.0\.1:7478"):
        steerq.Client("127.0.0.1:7478")
    monkeypatch.setenv("STEERQ_ADDRESS", "127.0.0.2:7477")
    with pytest.raises(steerq.Unauthenticated):
        steerq.Client()


def test_an_empty_token_does_not_fall_back_on_the_profiles():
    profile.save(profile.Profile("127.0.0.1:7477", "s3cret"))
    with pytest.raises(steerq.Unauthenticated):
        steerq.Client(token="")


def test_arguments_come_before_the_environment_and_that_before_the_profile(monkeypatch):
    profile.save(profile.Profile("127.0.0.1:1", "profile"))
    monkeypatch.setenv("STEERQ_TOKEN", "environment\r\n")
    found = resolve(None, None, None, None)
    assert (found.address, found.token) == ("127.0.0.1:1", "environment")
    monkeypatch.setenv("STEERQ_ADDRESS", "127.0.0.1:2")
    assert resolve(None, None, None, None).address == "127.0.0.1:2"
    found = resolve("127.0.0.1:3", "argument", None, None)
    assert (found.address, found.token) == ("127.0.0.1:3", "argument")


@pytest.mark.parametrize(
    ("typed", "address", "tls"),
    [
        ("localhost", "localhost:7477", False),
        (":9000", "127.0.0.1:9000", False),
        (" [::1]:9000\n", "[::1]:9000", False),
        ("Q.example:9000", "q.example:9000", True),
        ("http://q.example:9000/", "q.example:9000", False),
        ("https://q.example", "q.example:443", True),
        ("https://localhost:9000", "localhost:9000", True),
        ("bücher.example", "xn--bcher-kva.example:7477", True),
    ],
)
def test_addresses_are_taken_as_typed_with_tls_off_loopback(typed, address, tls):
    found = resolve(typed, "t", None, None)
    assert (found.address, found.tls) == (address, tls)


@pytest.mark.parametrize(
    "typed", ["", "a b", "host:port", "host:99999", "http://h/path", "postgres://u:s3cret@h/db"]
)
def test_a_bad_address_is_refused_without_being_quoted(typed):
    with pytest.raises(steerq.InvalidArgument, match="HOST:PORT") as caught:
        steerq.Client(typed, token="t")
    assert "s3cret" not in str(caught.value)


def test_a_ca_turns_tls_on_and_plaintext_turns_it_off(monkeypatch, tmp_path):
    ca = tmp_path / "ca.pem"
    with pytest.raises(steerq.InvalidArgument, match="Cannot read the CA file"):
        resolve("localhost", "t", ca, None)
    ca.write_text(PEM)
    assert resolve("localhost", "t", ca, None).root_certificates == PEM.encode()
    assert not resolve("q.example", "t", None, True).tls
    monkeypatch.setenv("STEERQ_PLAINTEXT", "true")
    assert not resolve("q.example", "t", None, None).tls
    monkeypatch.setenv("STEERQ_CA", str(ca))
    assert resolve("localhost", "t", None, None).tls


async def test_tls_with_a_server_that_has_none_is_not_retried(connect, steerq_server):
    with pytest.raises(steerq.SteerqError) as caught:
        await connect(f"https://{steerq_server.address}", "t").whoami()
    assert caught.value.reason == "TLS_FAILED"


async def test_loopback_never_goes_through_a_proxy(
    connect, steerq_server, monkeypatch, unused_address
):
    monkeypatch.setenv("grpc_proxy", f"http://{unused_address}")
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    client = connect(steerq_server.address, steerq_server.token, fail_fast=True)
    assert (await client.whoami()).role == "admin"


async def test_fail_fast_covers_every_kind_of_call(connect, unused_address):
    client = connect(unused_address, "t", fail_fast=True, timeout=600)
    chat = client.session("s")

    async def handler(run):
        raise AssertionError

    for call in (
        chat.status,
        lambda: chat.enqueue("hi"),
        lambda: chat.upload(b"bytes"),
        lambda: chat.download("upload"),
        lambda: anext(chat.watch()),
        lambda: chat.drain(handler),
        lambda: client.serve(handler),
    ):
        with pytest.raises(steerq.Unavailable, match="connection refused"):
            await call()


async def test_a_closed_client_says_so(client, chat):
    await chat.status()
    await client.close()
    for call in (chat.status, lambda: chat.enqueue("hi"), lambda: chat.run().__aenter__()):
        with pytest.raises(steerq.SteerqError, match="closed"):
            await call()


def test_importing_the_sdk_loads_nothing_that_it_can_do_without():
    script = "import sys, steerq; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"steerq_server", "steerq.integrations", "tenacity"} & set(loaded)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_makes_request_ids_of_its_own():
    script = (
        "import os; from steerq._caller import new_request_id as new\n"
        "child = os.fork(); os.write(1, (new() + ' ').encode()); child and os.wait()"
    )
    assert len(set(subprocess.check_output([sys.executable, "-c", script]).split())) == 2


@pytest.mark.parametrize(
    "name", ["Client", "Session", "Run", "Watch", "SettingsClient", "PreferencesClient"]
)
def test_both_clients_have_the_same_methods(name):
    blocking, twin = (
        {member for member in dir(getattr(steerq, each)) if not member.startswith("_")}
        for each in (name, f"Async{name}")
    )
    assert blocking == twin


async def test_tls_needs_the_right_certificate_authority(connect, start_server, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    pair = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
    server = start_server(tls_cert=pair, tls_key=pair)
    assert (await connect(server.address, server.token, ca=tmp_path / "ca.pem").whoami()).subject
    with pytest.raises(steerq.SteerqError, match="STEERQ_CA") as caught:
        await connect(server.address, server.token, ca=tmp_path / "other.pem").whoami()
    assert caught.value.reason == "TLS_FAILED"
