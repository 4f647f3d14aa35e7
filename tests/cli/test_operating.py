import os
import re
import signal
import socket
from contextlib import suppress

import psutil
import pytest

import steerq
from steerq import profile

ANY_PORT = ("--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The embedded database's folder, for every command of the test."""
    monkeypatch.setenv("STEERQ_DATA_DIR", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def serve(spawn, data):
    def start():
        server = spawn("serve", *ANY_PORT)
        said = ""
        while not said.endswith("Ready.\n"):
            said += (more := server.stdout.readline())
            assert more, server.stderr.read()
        return server, said

    return start


@pytest.fixture
def refused(spawn, data):
    def run(*options, **environment):
        server = spawn("serve", *ANY_PORT, *options, env=os.environ | environment)
        said, error = server.communicate()
        assert (server.returncode, said) == (1, "")
        assert re.fullmatch(r"Error: .*\n", error)
        return error

    return run


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.timeout(120)
def test_the_life_of_an_embedded_server(offline, serve, refused, data):
    # It needs no configuration, and its profile is private.
    server, said = serve()
    assert profile.path().stat().st_mode & 0o777 == 0o600
    first_token = profile.load().token
    assert first_token not in said
    sent = [offline.json("enqueue", "s", f"Text {n}", "--model", n)["message"] for n in range(5)]

    # A second server is turned away, and other commands share its database.
    before = profile.load()
    assert f"in use by another steerq server (process {server.pid})" in refused()
    assert profile.load() == before
    with steerq.Client(token=offline("token", "create", "bob", "--role", "service")) as bob:
        assert bob.whoami().subject == "bob"

    # SIGKILL leaves no Postgres, and loses nothing.
    children = psutil.Process(server.pid).children(recursive=True)
    assert "postgres" in {each.name() for each in children}
    server.kill()
    while children := list(filter(is_running, children)):
        psutil.wait_procs(children, timeout=0.1)
    server, _ = serve()
    assert offline.json("status", "s")["queue"] == sent
    assert profile.load().token == first_token
    server.send_signal(signal.SIGINT)
    assert "Traceback" not in server.communicate()[1]
    assert server.returncode == 0

    # A revocation, made while no server runs, is not undone by the next.
    offline("token", "revoke", first_token)
    server, said = serve()
    assert "revoked" in said
    tokens = offline.json("token", "list")
    assert [(each["subject"], bool(each["revoked_at"])) for each in tokens] == [
        ("admin", True),
        ("bob", False),
    ]
    server.terminate()
    assert server.wait() == 0


@pytest.mark.parametrize("option", ["--listen", "--http-listen"])
def test_a_port_in_use(refused, data, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        error = refused(option, address)
    assert f"{address}: address already in use" in error
    assert option in error
    assert not data.exists()


def test_an_unreachable_database(refused, data):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        error = refused(STEERQ_DATABASE_URL=f"postgres://me:secret@{address}/db")
    assert address in error
    assert "secret" not in error
    assert not data.exists()
    assert profile.load() is None


@pytest.mark.parametrize(
    ("options", "environment", "cause"),
    [
        (["--lease", "soon"], {}, "--lease (STEERQ_LEASE) must be a duration"),
        (["--listen", "7477"], {}, "must be HOST:PORT"),
        (["--log-level", "loud"], {}, "--log-level"),
        (["--tls-cert", "cert.pem"], {}, "--tls-key"),
        ([], {"STEERQ_MAX_PER_SESSION": "-1"}, "STEERQ_MAX_PER_SESSION"),
        ([], {"STEERQ_MAX_PER_SESSION": "ten"}, "STEERQ_MAX_PER_SESSION"),
        (["--listen", "0.0.0.0:0"], {}, "--plaintext"),
        (["--http-listen", "[::]:0"], {}, "--plaintext"),
        (["--listen", "0.0.0.0:0", "--no-plaintext"], {"STEERQ_PLAINTEXT": "1"}, "--plaintext"),
    ],
)
def test_a_bad_option_is_refused_before_anything_starts(
    offline, monkeypatch, options, environment, cause
):
    started = []
    monkeypatch.setattr("steerq_server.cli.serving.serve", started.append)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert cause in offline.error("serve", *options)
    assert started == []


def test_an_option_wins_over_its_variable(offline, monkeypatch):
    started = []
    monkeypatch.setattr("steerq_server.cli.serving.serve", started.append)
    monkeypatch.setenv("STEERQ_LEASE", "5s")
    monkeypatch.setenv("STEERQ_MAX_PER_SESSION", "3")
    offline("serve", "--lease", "2m")
    assert [(each.lease.total_seconds(), each.max_per_session) for each in started] == [(120, 3)]


def test_tokens_on_a_database_of_ones_own(offline, steerq_postgres, monkeypatch):
    database = steerq_postgres.create_sibling()
    monkeypatch.setenv("STEERQ_DATABASE_URL", database.url)
    monkeypatch.setenv("STEERQ_LISTEN", "0.0.0.0:7477")  # As in a container; nothing listens.
    revision = offline.json("migrate")["revision"]
    assert database.sql("SELECT version_num FROM steerq.alembic_version")[0][0] == revision
    assert offline("token", "list") == "No tokens.\n"

    made = offline.json("token", "create", "zoë", "--role", "user", "--tenant", "acme")
    listed = offline("token", "list")
    assert listed.splitlines()[1].split()[:4] == [made["token_id"], "zoë", "user", "acme"]
    assert made["token"] not in listed

    assert "secret" not in offline.error("token", "revoke", "sq_000000000000_secret")
    offline("token", "revoke", made["token_id"])
    assert offline.json("token", "list")[0]["revoked_at"]


@pytest.mark.parametrize(
    ("subject", "cause"),
    [("", "subject"), ("workflow", "subject"), ("a\nb", "subject"), ("caf\udce9", "not UTF-8")],
    ids=range(4),
)
def test_a_bad_subject_creates_no_database(offline, data, subject, cause):
    assert cause in offline.error("token", "create", subject, "--role", "user")
    assert not data.exists()
