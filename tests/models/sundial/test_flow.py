"""The flow head's compiled loop, against its plain one."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ainode.kernels import plain_kernels
from ainode.kernels.cpu.flow import CompiledFlowHead
from ainode.kernels.cpu.linear import integer_linear
from ainode.models.layers.weights import Weights
from ainode.models.random_weights import write_random_checkpoint
from ainode.models.sundial import PUBLISHED
from ainode.models.sundial.flow import FlowHead
from tests.support.linear import random_dense
from tests.support.native import INSTRUCTION_SETS

STEPS = 4


def head_on(kernels, folder, width, blocks):
    sizes = {"hidden_size": width, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    write_random_checkpoint(folder, "sundial", PUBLISHED | sizes | {"flow_loss_depth": blocks})
    return FlowHead(Weights(folder / "model.safetensors"), kernels, blocks, STEPS)


def compiled(instructions):
    return replace(plain_kernels(), make_linear=partial(integer_linear, bits=16, instructions=instructions))


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize(("width", "blocks", "lines", "samples"), [(6, 1, 1, 1), (38, 3, 3, 7), (256, 2, 9, 10)])
@pytest.mark.usefixtures("two_threads")
def test_the_compiled_head_agrees_with_the_plain_one(tmp_path, instructions, width, blocks, lines, samples):
    head = head_on(compiled(instructions), tmp_path / "model", width, blocks)
    torch.manual_seed(0)
    conditions, noise = torch.randn(lines, width), torch.randn(lines, samples, head.project.inputs)
    together = torch.from_numpy(head.compiled(conditions, noise))
    torch.testing.assert_close(together, head.plain(conditions, noise), atol=1e-3, rtol=0)
    assert torch.equal(torch.from_numpy(head.compiled(conditions[-1:], noise[-1:])), together[-1:])


def test_other_kernels_take_the_plain_head(tmp_path):
    assert head_on(plain_kernels(), tmp_path / "model", 8, 1).compiled is None


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
def test_a_wrong_shape_never_reaches_the_compiled_head(instructions):
    square, modulate = (integer_linear(random_dense(outputs, 8), 16, instructions) for outputs in (8, 40))
    vectors = torch.zeros(3, 8), torch.zeros(8)
    for maps in [square] * 6, [modulate, *[square] * 4], [modulate, *[square] * 4, modulate]:
        with pytest.raises(ValueError, match="do not fit together"):
            CompiledFlowHead(maps, *vectors, 1e-6)
    head = CompiledFlowHead([modulate, *[square] * 5], *vectors, 1e-6)
    for conditions, noise in ((2, 7), (2, 3, 8)), ((2, 8), (1, 3, 8)), ((2, 8), (2, 3, 9)):
        with pytest.raises(ValueError, match="expected"):
            head(torch.zeros(conditions), torch.zeros(noise))
