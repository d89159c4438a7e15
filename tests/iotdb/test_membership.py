"""Joining, against ConfigNodes whose answers are scripted. They use the stubs that IoTDB's own Python client ships."""

import asyncio
import socket
import ssl
from contextlib import suppress

import pytest
import trustme
from iotdb.thrift.common.ttypes import TConfigNodeLocation, TEndPoint, TSStatus
from iotdb.thrift.confignode import IConfigNodeRPCService
from iotdb.thrift.confignode.ttypes import TAINodeInfo, TAINodeRegisterResp, TAINodeRestartResp, TShowAINodesResp
from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.transport.TTransport import TMemoryBuffer

import ainode
from ainode.config import Settings
from ainode.iotdb import membership
from ainode.iotdb.membership import Membership
from tests.support.waiting import eventually
from tests.support.wire import Client, sized

PORT = 12345
"""What the node says that it listens on. Nothing dials it."""
OK, REJECTED = TSStatus(200), TSStatus(1002, "Reject AINode start.\r\n\tBecause the ClusterName differs.")
ACCEPTED = TAINodeRegisterResp(OK, [], 7)


class ConfigNode:
    """Gives its replies in turn, and records each call as its method and the node's id."""

    def __init__(self, replies, protocol):
        self.replies, self.protocol, self.calls = list(replies), protocol, []

    def registerAINode(self, request):
        return self._answer("register", request)

    def restartAINode(self, request):
        return self._answer("restart", request)

    def showAINodes(self):
        return self.replies.pop(0)

    def _answer(self, method, request):
        self.request = request
        self.calls.append((method, request.aiNodeConfiguration.location.aiNodeId))
        return self.replies.pop(0)

    async def converse(self, reader, writer):
        with suppress(EOFError, ConnectionError):
            while True:
                call = TMemoryBuffer(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
                reply = TMemoryBuffer()
                IConfigNodeRPCService.Processor(self).process(self.protocol(call), self.protocol(reply))
                writer.write(sized(reply.getvalue()))
        writer.close()


@pytest.fixture
async def config_node():
    servers = []

    async def start(*replies, protocol=TBinaryProtocol, tls=None):
        node = ConfigNode(replies, protocol)
        servers.append(await asyncio.start_server(node.converse, "127.0.0.1", 0, ssl=tls))
        node.address = servers[-1].sockets[0].getsockname()
        node.location = TConfigNodeLocation(0, TEndPoint(*node.address), TEndPoint(*node.address))
        return node

    yield start
    for server in servers:
        server.close()


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(membership, "RETRY_INTERVAL_S", 0.01)


@pytest.fixture
def join(tmp_path):
    def run(seed, tls=None, **settings):
        return Membership(Settings(tmp_path, system_dir=tmp_path, **settings), tls).join(seed.address, PORT)

    return run


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "system.properties"


@pytest.mark.parametrize("compact", [False, True])
async def test_a_node_registers_once_and_restarts_under_that_id(config_node, join, saved, compact):
    protocol = TCompactProtocol if compact else TBinaryProtocol
    seed = await config_node(ACCEPTED, TAINodeRestartResp(OK, []), protocol=protocol)
    for _ in range(2):
        assert await join(seed, cluster_name="plant", thrift_compression_enabled=compact) == 7
    assert seed.calls == [("register", 0), ("restart", 7)]
    assert "ainode_id=7" in saved.read_text().splitlines()
    assert (seed.request.clusterName, seed.request.versionInfo.version) == ("plant", ainode.__version__)
    assert seed.request.aiNodeConfiguration.location.internalEndPoint == TEndPoint("127.0.0.1", PORT)


async def test_the_id_of_a_stock_home_is_taken_over(config_node, join, saved):
    saved.write_text("#Mon\nainode_id=2\ncluster_name=defaultCluster\nconfig_node_list=[TConfigNodeLocation(a=0)]\n")
    seed = await config_node(TAINodeRestartResp(OK, []))
    assert await join(seed) == 2
    assert seed.calls == [("restart", 2)]


async def test_a_wildcard_address_gives_way_to_one_that_can_be_dialled(config_node, join):
    seed = await config_node(ACCEPTED)
    await join(seed, rpc_address="0.0.0.0")
    assert seed.request.aiNodeConfiguration.location.internalEndPoint.ip == "127.0.0.1"


async def test_a_config_node_that_is_starting_is_waited_for(config_node, join):
    seed = await config_node(*(TAINodeRegisterResp(TSStatus(code), []) for code in (904, 1009, 400)), ACCEPTED)
    assert await join(seed) == 7


async def test_a_redirect_leads_straight_to_the_leader(config_node, join):
    leader, other = await config_node(ACCEPTED), await config_node()
    redirect = TSStatus(400, redirectNode=leader.location.internalEndPoint)
    assert await join(await config_node(TAINodeRegisterResp(redirect, [other.location, leader.location]))) == 7
    assert not other.calls


async def test_with_no_leader_named_the_listed_config_nodes_are_tried_in_turn(config_node, join):
    seed, other, leader = await config_node(), await config_node(), await config_node(ACCEPTED)
    for follower in (seed, other):
        follower.replies = [TAINodeRegisterResp(TSStatus(400), [seed.location, other.location, leader.location])]
    assert await join(seed) == 7
    assert len(seed.calls) == len(other.calls) == 1


async def test_a_stale_id_is_replaced(config_node, join, saved):
    saved.write_text("ainode_id=2\n")
    assert await join(await config_node(TAINodeRestartResp(REJECTED, []), ACCEPTED)) == 7
    assert "ainode_id=7" in saved.read_text()


async def test_an_id_that_thrift_cannot_carry_counts_as_lost(config_node, join, saved):
    saved.write_text(f"ainode_id={2**31}\n")
    assert await join(await config_node(ACCEPTED)) == 7


async def test_a_lost_id_is_recovered_from_the_cluster(config_node, join, saved):
    saved.write_bytes(b"\0\xff")
    members = TShowAINodesResp(OK, [TAINodeInfo(5, "Unknown", "127.0.0.1", PORT)])
    seed = await config_node(TAINodeRegisterResp(REJECTED, []), members, TAINodeRestartResp(OK, []))
    assert await join(seed) == 5
    assert "ainode_id=5" in saved.read_text()


@pytest.mark.parametrize("code", [1501, 1506])
async def test_another_ainodes_place_is_not_taken(config_node, join, caplog, code):
    members = TShowAINodesResp(OK, [TAINodeInfo(5, "Running", "127.0.0.1", PORT + 1)])
    assert await join(await config_node(TAINodeRegisterResp(TSStatus(code), []), members)) is None
    assert f"has its one AINode already, at '127.0.0.1:{PORT + 1}'" in caplog.text


async def test_a_refusal_is_logged_on_one_line_and_keeps_the_saved_id(config_node, join, saved, caplog):
    saved.write_text("ainode_id=2\n")
    replies = TAINodeRestartResp(REJECTED, []), TAINodeRegisterResp(REJECTED, []), TShowAINodesResp(OK, [])
    assert await join(await config_node(*replies)) is None
    assert "1002 'Reject AINode start. Because the ClusterName differs.'" in caplog.text
    assert saved.read_text() == "ainode_id=2\n"


async def test_an_id_that_cannot_be_saved_does_not_stop_the_join(config_node, join, saved, caplog):
    saved.mkdir()
    assert await join(await config_node(ACCEPTED)) == 7
    assert "Cannot save the node's id" in caplog.text


async def test_a_config_node_is_joined_over_tls(config_node, join):
    authority, server, client = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    assert await join(await config_node(ACCEPTED, tls=server), client) == 7


@pytest.mark.parametrize(("listening", "cause"), [(False, "the connection is refused"), (True, "no answer within")])
def test_an_unreachable_config_node_is_named_once_while_the_node_serves(
    serve, host, monkeypatch, caplog, listening, cause
):
    monkeypatch.setattr(membership, "ATTEMPT_TIMEOUT_S", 0.1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        front = serve(seed_config_node=silent.getsockname())
        message = f"ConfigNode at 127.0.0.1:{silent.getsockname()[1]} yet: {cause}"
        eventually(lambda: message in caplog.text)
        with Client(front.port) as client:
            assert client.heartbeat() == "Running"
            assert client.forecast("timer_xl", range(96), 8).shape == (8,)
        assert caplog.text.count(message) == 1
        assert not front.joining.done()
        host.run(front.close())
