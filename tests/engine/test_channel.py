import socket
import threading

import numpy as np
import pytest

from ainode.blocks import Block
from ainode.engine.__main__ import Channel
from ainode.engine.messages import Cancel, Submit, frame, unframe
from ainode.models.task import Question, TaskBlock
from ainode.series import Series


@pytest.fixture
def ends():
    node, pool = socket.socketpair()
    with node, pool:
        yield node, Channel(pool)


def submit(*series):
    return Submit(1, "model", TaskBlock(Question(4, (), {}), Block.of([Series(each) for each in series])))


@pytest.mark.parametrize("piece", [3, 1000, 10**7])
def test_messages_of_any_size_arrive_whole_and_in_order_however_the_bytes_are_cut(ends, piece):
    node, channel = ends
    messages = [[Cancel(tuple(range(count)))] for count in (0, 1, 20_000, 2, 11_000, 3)]
    data = b"".join(map(frame, messages))
    sender = threading.Thread(target=lambda: [node.sendall(data[at : at + piece]) for at in range(0, len(data), piece)])
    sender.start()
    assert [channel.get() for _ in messages] == messages
    sender.join()
    assert channel.empty()


def test_a_message_that_was_read_with_the_one_before_still_counts_as_waiting(ends):
    node, channel = ends
    node.sendall(frame("first") + frame("second"))
    assert (channel.get(), channel.empty()) == ("first", False)
    channel.put("loaded")
    assert ({channel.get(), channel.get()}, channel.empty()) == ({"second", "loaded"}, True)


@pytest.mark.parametrize("shapes", [[(5,)], [(1, 5)], [(2, 5)], [(5,), (3, 2)], [(20_000,)]])
def test_blocks_of_one_layout_each_arrive_with_their_own_values(shapes):
    random = np.random.default_rng(0)
    sent = [[random.normal(size=shape) for shape in shapes] for _ in range(2)]
    received = [unframe(frame([submit(*series)])[8:])[0].tasks.series for series in sent]
    for series, block in zip(sent, received, strict=True):
        for values, one in zip(series, block, strict=True):
            np.testing.assert_array_equal(one.targets, np.atleast_2d(values))
