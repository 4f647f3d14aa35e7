import socket
from pathlib import Path

import pytest

from steerq import profile

TOKEN = "sq_1_a+b&c"


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        profile.save(profile.Profile("127.0.0.1:1", TOKEN, http_url=url))
        yield url


@pytest.fixture
def opened(monkeypatch):
    pages = []

    def read(uri):
        pages.append(Path(uri.removeprefix("file://")).read_text())
        return True

    monkeypatch.setattr("webbrowser.open", read)
    return pages


def test_the_token_is_only_in_a_private_page_that_is_then_removed(url, browser, spawn):
    said = spawn("console", '"><b> é', "--wait", 0).communicate()
    (argument,), mode, page = browser()
    assert f'url={url}/#token=sq_1_a%2Bb%26c&amp;session=%22%3E%3Cb%3E%20%C3%A9"' in page
    assert mode == 0o600
    assert "sq_1" not in argument
    assert said == (f"Opening {url}\n", "")
    assert not Path(argument.removeprefix("file://")).exists()


def test_the_profiles_token_goes_only_to_the_profiles_url(offline, url, opened, monkeypatch):
    other = "https://steerq.example"
    assert "STEERQ_TOKEN" in offline.error("console", "--url", other)
    monkeypatch.setenv("STEERQ_TOKEN", "sq_2_theirs")
    offline("console", "--url", f"{other}/", "--wait", 0)
    (page,) = opened
    assert f"{other}/#token=sq_2_theirs" in page


def test_another_servers_token_does_not_go_to_the_profiles_url(offline, url, opened, monkeypatch):
    monkeypatch.setenv("STEERQ_ADDRESS", "steerq.example:7477")
    monkeypatch.setenv("STEERQ_TOKEN", "sq_2_theirs")
    assert "--url" in offline.error("console")
    assert opened == []


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("javascript:alert(1)", "must be like"),
        ("https://steerq.example/?next=", "must be like"),
        ("https://steerq.example:port", "must be like"),
        ("http://steerq.example", "--plaintext"),
    ],
)
def test_a_url_that_would_expose_the_token_is_refused(offline, opened, monkeypatch, given, cause):
    monkeypatch.setenv("STEERQ_TOKEN", TOKEN)
    assert cause in offline.error("console", "--url", given)
    assert opened == []


def test_it_says_when_no_server_is_there(offline, opened):
    assert "steerq serve" in offline.error("console")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        profile.save(profile.Profile("127.0.0.1:1", TOKEN, http_url=url))
        assert f"Nothing answers at {url}" in offline.error("console")
    assert opened == []


def test_it_says_when_there_is_no_browser(offline, url, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda _: False)
    assert f"No browser was found. Open {url}" in offline.error("console")
