import asyncio
import socket

import pytest
import trustme
from typer.testing import CliRunner

from ainode.cli import app
from ainode.config import Settings
from ainode.node.node import Node
from tests.support.http import serving
from tests.support.waiting import until


def check(port, **variables):
    ended = CliRunner().invoke(app, ["health"], env={"AIN_HTTP_PORT": str(port), **variables})
    return ended.exit_code, ended.output


@pytest.mark.parametrize("tls", [False, True])
async def test_a_ready_node_passes_without_its_key_and_whatever_names_it_answers_to(node, tmp_path, tls):
    certificate = tmp_path / "node.pem"
    trustme.CA().issue_cert("forecasts.test").private_key_and_cert_chain_pem.write_to_path(certificate)
    guarded = {"http_api_keys": ("secret",), "http_allowed_hosts": ("forecasts.test",)}
    variables = {"AIN_HTTP_ADDRESS": "0.0.0.0", "AIN_HTTP_SSL_CERT_FILE": str(certificate) if tls else ""}
    await until(lambda: node.health().ready)
    async with serving(node, **guarded, http_ssl_cert_file=certificate if tls else None) as client:
        port = client.base_url.port
        assert await asyncio.to_thread(check, port, **variables) == (
            0,
            f"The node on 127.0.0.1 port {port} is ready.\n",
        )


async def test_a_node_that_is_not_ready_fails_with_its_reason(tmp_path):
    unstarted = Node(Settings(tmp_path))
    async with serving(unstarted) as client:
        status, output = await asyncio.to_thread(check, client.base_url.port)
    assert status == 1
    assert output.endswith(f"is not ready. {unstarted.health().reason}\n")


def test_a_closed_port_fails():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, output = check(deaf.getsockname()[1])
    assert status == 1
    assert "No node answers on 127.0.0.1" in output
