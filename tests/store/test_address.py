import asyncio
import socket
import ssl
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from urllib.parse import quote

import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from steerq_server.failures import StartupError
from steerq_server.store.address import DatabaseAddress, explain
from steerq_server.store.embedded import EmbeddedPostgres

PLAIN = "postgresql://u:pw@h:5432/db"
PASSWORD = "p@ss/w#rd?:+é"


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("postgres://u:pw@h:5432/db", PLAIN),
        ("postgresql+asyncpg://u:pw@h:5432/db?ssl=true", f"{PLAIN}?sslmode=require"),
        (f' "{PLAIN}"\r\n', PLAIN),
        (f"psql '{PLAIN}'", PLAIN),
        (f'DATABASE_URL="{PLAIN}"', PLAIN),
        (f"{PLAIN}?pgbouncer=true&connection_limit=1&schema=public&connect_timeout=9", PLAIN),
        (
            f"{PLAIN}?sslmode=require&channel_binding=require",
            f"{PLAIN}?sslmode=verify-full&sslrootcert=system",
        ),
        (f"{PLAIN}?options=-c+jit%3Doff", f"{PLAIN}?options=-c%20jit%3Doff"),
        ("postgres://u:pw@[::1]:5432/db", "postgresql://u:pw@[::1]:5432/db"),
        ("postgres://a:1,b:2/db", "postgresql://a:1,b:2/db"),
        ("postgres:///db?host=/run/my pg", "postgresql:///db?host=/run/my%20pg"),
        ("postgres://u@h:7/db?host=/run/pg", "postgresql://u@/db?host=/run/pg&port=7"),
        ("postgres://h/db?user=me@azure&password=a+b", "postgresql://me%40azure:a%2Bb@h/db"),
        ("postgres://me@azure:pw@h/db", "postgresql://me%40azure:pw@h/db"),
        ("postgres://u:12/a@b#c?@h/db", "postgresql://u:12%2Fa%40b%23c%3F@h/db"),
        ("postgres://u:50%off@h/db", "postgresql://u:50%25off@h/db"),
    ],
)
def test_a_url_is_read_as_hosts_print_it(typed, url):
    assert DatabaseAddress.parse(typed).url == url
    assert DatabaseAddress.parse(url).url == url


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(), st.text(), st.text())
def test_any_escaped_name_or_password_survives(user, password, database):
    escaped = (quote(text, safe="") for text in (user, password, database))
    address = DatabaseAddress.parse("postgres://{}:{}@h/{}".format(*escaped))
    assert (address.user, address.password, address.database) == (user, password, database)
    assert DatabaseAddress.parse(address.url) == address


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "not of the form"),
        ("mysql://u:s3cret@h/db", "not of the form"),
        ("host=h password=s3cret", "not of the form"),
        ("postgres://u:s3cret/db", "not of the form"),
        ("postgres://u:s3cret@h:99999/db", "port"),
        ("postgres://u:s3cret%ff@h/db", "%25"),
        ("postgres://u:s3cret@h/db?sslmode=yes", "sslmode"),
        ("postgres://u:s3cret@h/db?connect_timeout=soon", "connect_timeout"),
        ("postgres://u:s3cret@h/db?sslmod=require", "'sslmod'"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause_and_without_its_password(typed, cause):
    with pytest.raises(StartupError, match=cause) as refusal:
        DatabaseAddress.parse(typed)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    "rest", ["u:s3cret@h/db", "u:a@s3cret@h", "h?password=s3cret", "h?sslpassword=s3cret"]
)
def test_printing_hides_passwords(rest):
    address = DatabaseAddress.parse(f"postgres://{rest}")
    assert "s3cret" in address.url
    assert "s3cret" not in f"{address} {address!r}"


@pytest.fixture(scope="module")
async def database(tmp_path_factory):
    """A Postgres on which `guest` needs a password."""
    folder = tmp_path_factory.mktemp("address")
    with EmbeddedPostgres(folder) as postgres:
        await fetch(postgres.address, f"create role guest login password '{PASSWORD}'")
    (folder / "postgres" / "pg_hba.conf").write_text(
        "local all guest scram-sha-256\nlocal all all trust\n"
    )
    with postgres:
        yield postgres.address


async def fetch(address, query="select 1", **options):
    connection = await address.connect(**options)
    try:
        return await connection.fetchval(query)
    finally:
        await connection.close()


async def failure(address):
    try:
        await fetch(address)
    except Exception as error:
        return str(explain(address, error))
    pytest.fail("it connected")


@asynccontextmanager
async def on_loopback(database, certificate=None):
    """Put a TCP port, with TLS if there is a certificate, in front of the database's socket."""

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def serve(reader, writer):
        await reader.readexactly(8)  # The request for TLS.
        writer.write(b"S" if certificate else b"N")
        if certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            certificate.configure_cert(context)
            with suppress(OSError):
                await writer.start_tls(context)
        path = dict(database.parameters)["host"] + "/.s.PGSQL.5432"
        from_database, to_database = await asyncio.open_unix_connection(path)
        await asyncio.gather(copy(reader, to_database), copy(from_database, writer))

    async with (
        asyncio.TaskGroup() as tasks,
        await asyncio.start_server(lambda *s: tasks.create_task(serve(*s)), "127.0.0.1") as server,
    ):
        port = server.sockets[0].getsockname()[1]
        yield f"postgres://guest:{PASSWORD}@127.0.0.1:{port}/postgres"


async def test_an_unescaped_password_and_other_drivers_parameters_connect(database):
    async with on_loopback(database) as url:
        address = DatabaseAddress.parse(f"{url}?pgbouncer=true&supa=x&options=-c%20work_mem%3D7MB")
        assert await fetch(address, "select current_user") == "guest"
        assert await fetch(address, "show work_mem") == "7MB"
        assert await fetch(address, "show application_name") == "steerq"


async def test_driver_options_are_passed_on(database):
    with pytest.raises(TimeoutError):
        await fetch(database, "select pg_sleep(30)", command_timeout=0.01)


async def test_tls_is_checked_as_the_url_asks(database, tmp_path, monkeypatch):
    authority, root = trustme.CA(), tmp_path / "root.pem"
    authority.cert_pem.write_to_path(root)
    async with on_loopback(database, authority.issue_cert("127.0.0.1")) as url:
        named = f"{url}?sslmode=verify-full&sslrootcert={root}"
        bound = DatabaseAddress.parse(f"{url}?sslmode=require&channel_binding=require")
        assert await fetch(DatabaseAddress.parse(f"{url}?sslmode=require")) == 1
        assert await fetch(DatabaseAddress.parse(named)) == 1
        assert "does not exist" in await failure(DatabaseAddress.parse(f"{named}.missing"))
        assert "certificate is not trusted" in await failure(bound)
        monkeypatch.setenv("SSL_CERT_FILE", str(root))
        assert await fetch(bound) == 1


async def test_a_server_without_tls_is_explained(database):
    async with on_loopback(database) as url:
        address = DatabaseAddress.parse(f"{url}?sslmode=require")
        assert "does not offer TLS" in await failure(address)


async def test_a_wrong_password_is_explained_without_showing_it(database):
    message = await failure(replace(database, user="guest", password="s3cret"))
    assert "password is wrong" in message
    assert "s3cret" not in message


async def test_a_missing_database_is_explained(database):
    assert '"nope" does not exist. Create it' in await failure(database.with_database("nope"))


async def test_a_missing_socket_is_explained():
    address = DatabaseAddress.parse("postgres:///db?host=/no/such/folder")
    assert "no socket there" in await failure(address)


async def test_a_closed_port_and_a_silent_one_are_explained():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        address = DatabaseAddress.parse(f"postgres://127.0.0.1:{port}/db")
        assert "refused" in await failure(address)
        listener.listen()
        impatient = DatabaseAddress.parse(f"{address.url}?connect_timeout=0.05")
        assert "did not answer in time" in await failure(impatient)


def test_an_unknown_host_is_explained():
    error = socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    assert "host name was not found" in str(explain(DatabaseAddress.parse(PLAIN), error))
