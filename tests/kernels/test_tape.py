import gc
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from ainode.kernels import AttentionSpec, Spans, choose_kernels, plain_kernels
from ainode.kernels.cpu.attention import PackedAttention
from ainode.kernels.cpu.linear import integer_linear
from ainode.kernels.cpu.norm import CompiledLayerNorm
from ainode.kernels.cpu.tape import make_tape
from ainode.kernels.linear import fill_blank
from tests.support.native import FOLDERS, INSTRUCTION_SETS, ROUND, load_on, step_together, wave

pytestmark = pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
SPEC = AttentionSpec(2, 8, 0.3, causal=True)
SPANS = Spans(np.array([9, 4]), np.array([2, 1]), np.arange(13))
TOKENS = np.random.default_rng(0).standard_normal((13, 16), np.float32) * (np.arange(13) % 5 > 0)[:, None]


def kernels_for(instructions, bits=16):
    return replace(
        plain_kernels(),
        make_linear=partial(integer_linear, bits=bits, instructions=instructions),
        attention=partial(PackedAttention, instructions=instructions),
        layer_norm=CompiledLayerNorm(instructions),
        record=partial(make_tape, instructions=instructions),
    )


def replayed_and_direct(network, call):
    assert network.replay
    replayed = call()
    network.replay = None
    return replayed, call()


@pytest.mark.parametrize("name", FOLDERS)
@pytest.mark.parametrize("bits", [16, 8])
def test_a_model_gives_the_same_bits_with_and_without_its_tape_in_first_and_later_rounds(instructions, name, bits):
    model = load_on(FOLDERS[name], kernels_for(instructions, bits))
    questions = [(wave(length), ROUND[name] + 20, {}) for length in (100, 200, 177, 500)]
    np.testing.assert_array_equal(*replayed_and_direct(model.network, lambda: step_together(model, questions)))


def test_the_probe_gives_a_tape_only_to_the_compiled_kernels(instructions):
    for precision, expected in ("int16", True), ("float32", False):
        assert bool(load_on(FOLDERS["timer_xl"], choose_kernels("cpu", precision)).network.replay) == expected


@pytest.mark.parametrize("seed", range(20))
def test_any_wiring_of_kernels_is_replayed_and_no_buffer_is_reused_while_its_value_is_needed(instructions, seed):
    kernels, vector = kernels_for(instructions), torch.linspace(1, 2, 16)
    torch.manual_seed(seed)
    square, wide = (kernels.linear(torch.randn(size, 16) / 4) for size in (16, 48))
    sparse = kernels.for_sparse_inputs().linear(torch.randn(16, 48) / 7)

    def network(tokens, attention):
        random, values = np.random.default_rng(seed), [tokens]
        steps = (
            square,
            lambda x, other: sparse(wide(x), other),
            lambda x, other: square(attention(wide(x)), other),
            lambda x, other: kernels.layer_norm(x, vector, vector, 1e-5),
            lambda x, other: fill_blank(x, other, vector),
        )
        for _ in range(12):
            x, other = values[-1], values[random.integers(len(values))]
            values.append(steps[random.integers(len(steps))](*((x, other) if random.random() < 0.7 else (other, x))))
        return square(attention(wide(values[-1]), only_wanted=True), values[-2][attention.wanted])

    packed, tokens = kernels.packed(network, SPEC, 16), TOKENS.copy()
    replayed, direct = replayed_and_direct(packed, lambda: packed(tokens, SPANS)[0])
    np.testing.assert_array_equal(replayed, direct)
    np.testing.assert_array_equal(tokens, TOKENS)


def test_a_pass_whose_buffers_get_huge_pages_gives_the_same_bits(instructions):
    kernels, num_tokens = kernels_for(instructions), 2100  # With 4,096 floats for each, that is over 32 MiB.
    up, down = kernels.linear(torch.randn(4096, 16)), kernels.linear(torch.randn(16, 4096))
    packed = kernels.packed(lambda tokens, _: down(up(tokens)), SPEC, 16)
    tokens = np.random.default_rng(0).standard_normal((num_tokens, 16), np.float32)
    spans = Spans(np.array([num_tokens]), np.array([1]), np.arange(num_tokens))
    np.testing.assert_array_equal(*replayed_and_direct(packed, lambda: packed(tokens, spans)[0]))


@pytest.mark.parametrize("more", [torch.relu, lambda h: h + 1, lambda h: h[:3], lambda h: h.clone()])
def test_a_network_that_does_more_than_call_kernels_runs_as_it_is_written(instructions, more):
    kernels = kernels_for(instructions)
    linear = kernels.linear(torch.randn(5, 16))
    packed = kernels.packed(lambda tokens, _: more(linear(tokens)), SPEC, 16)
    assert packed.replay is None
    assert torch.equal(packed(TOKENS, SPANS)[0], more(linear(torch.from_numpy(TOKENS))))


def test_a_wrong_shape_never_reaches_the_compiled_code(instructions):
    kernels = kernels_for(instructions)
    square, wide = (kernels.linear(torch.randn(size, 16)) for size in (16, 48))
    for misfit in (
        lambda x, attention: square(wide(x)),
        lambda x, attention: wide(x, x),
        lambda x, attention: attention(x),
        lambda x, attention: square(x, x[attention.wanted]),
        lambda x, attention: attention(wide(x[attention.wanted])),
        lambda x, attention: kernels.layer_norm(x, torch.ones(15), torch.ones(15), 1e-5),
    ):
        with pytest.raises(ValueError, match="expected float32"):
            kernels.packed(misfit, SPEC, 16)(TOKENS, SPANS)
    packed = kernels.packed(lambda x, attention: attention(wide(x), 1), SPEC, 16, num_cached_layers=1)
    assert packed.replay
    for tokens in TOKENS[1:], TOKENS[:, 1:], TOKENS.astype(np.float64):
        with pytest.raises(ValueError, match="expected float32"):
            packed(tokens, SPANS)
    with pytest.raises(IndexError, match="no layer 1"):
        packed(TOKENS, replace(SPANS, slots=packed.slab.allocate(13)))


def test_a_tape_keeps_its_weights_for_just_as_long_as_it_lives(instructions):
    maps = [kernels_for(instructions).linear(torch.randn(5, 16))]
    alive = weakref.ref(maps[0])
    gc.disable()
    try:
        tape = make_tape(lambda x, _: maps.pop()(x), SPEC, 16, instructions)
        assert alive()
        del tape
        assert not alive()
    finally:
        gc.enable()
