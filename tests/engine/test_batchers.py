from types import SimpleNamespace

from ainode.engine.batchers import BasicBatcher, PackedBatcher
from ainode.engine.request import InferenceRequest

REQUESTS = [InferenceRequest(number, "m", SimpleNamespace(shape=shape)) for number, shape in enumerate("abac")]


def ids(batcher):
    return [[request.id for request in batch] for batch in batcher.batch(REQUESTS)]


def test_the_basic_batcher_joins_only_equal_shapes():
    assert ids(BasicBatcher()) == [[0, 2], [1], [3]]


def test_the_packed_batcher_joins_all_with_equal_shapes_side_by_side():
    assert ids(PackedBatcher()) == [[0, 2, 1, 3]]
