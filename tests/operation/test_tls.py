import os
import ssl
import subprocess
import sys

import httpx
import pytest
import trustme

import steerq


@pytest.fixture
def secure(start_server, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    ca, cert, key = (tmp_path / name for name in ("ca.pem", "cert.pem", "key.pem"))
    authority.cert_pem.write_to_path(ca)
    issued.cert_chain_pems[0].write_to_path(cert)
    issued.private_key_pem.write_to_path(key)
    return start_server(tls_cert=cert, tls_key=key), ca


def test_only_callers_that_trust_the_authority_get_through(secure, tmp_path):
    server, ca = secure
    with server.client(ca=str(ca)) as client:
        client.session("chat").enqueue("over TLS")

    cli = subprocess.run(
        [sys.executable, "-m", "steerq_server", "status", "chat", "--ca", ca],
        env=os.environ | {"STEERQ_ADDRESS": server.address, "STEERQ_TOKEN": server.token},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "over TLS" in cli.stdout

    assert server.http_url.startswith("https://")
    trust = ssl.create_default_context(cafile=ca)
    assert httpx.get(f"{server.http_url}/healthz", verify=trust).status_code == 200

    stranger = tmp_path / "stranger.pem"
    trustme.CA().cert_pem.write_to_path(stranger)
    with server.client(ca=str(stranger)) as client, pytest.raises(steerq.SteerqError) as refused:
        client.whoami()
    assert refused.value.reason == "TLS_FAILED"
    with server.client(fail_fast=True) as client, pytest.raises(steerq.Unavailable):
        client.whoami()
