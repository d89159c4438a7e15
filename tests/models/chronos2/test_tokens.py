from dataclasses import replace

import numpy as np
import pytest

from ainode.blocks import Lines
from ainode.kernels.cpu.patches import CompiledCut
from ainode.models.chronos2.tokens import Tokenizer
from tests.support.native import INSTRUCTION_SETS, tiny

pytestmark = pytest.mark.parametrize("instructions", INSTRUCTION_SETS)


def cutters(instructions, squashed=True):
    tokenizer = Tokenizer(replace(tiny("chronos2").config, arcsinh=squashed))
    return tokenizer, CompiledCut(instructions, tokenizer._blank, tokenizer._max_past, squashed)


@pytest.mark.parametrize("seed", range(12))
def test_the_compiled_tokens_are_the_plain_ones_with_gaps_and_a_known_future(instructions, seed):
    (tokenizer, compiled), random = cutters(instructions, squashed=seed % 3 > 0), np.random.default_rng(seed)
    config = tokenizer.config

    def line(length):
        return np.where(random.random(length) < random.choice([0, 0.3, 0.95, 1]), np.nan, random.normal(0, 9, length))

    past = Lines.of([line(length) for length in (1, config.patch, config.max_context, *random.integers(1, 200, 5))])
    num_future = random.choice([1, 2, config.round_length // config.patch], len(past))
    known = [line(random.choice([0, count * config.patch - 3, count * config.patch])) for count in num_future]
    arguments = past.values, past.lengths, Lines.of(known) if seed % 2 else None, num_future
    (features, spans), (plain_features, plain_spans) = compiled(*arguments), tokenizer.plain_cut(*arguments)
    np.testing.assert_allclose(features, plain_features, rtol=1e-6)
    for name in "lengths", "num_wanted", "positions":
        np.testing.assert_array_equal(getattr(spans, name), getattr(plain_spans, name))


def test_lengths_that_do_not_fit_are_refused(instructions):
    tokenizer, compiled = cutters(instructions)
    too_long, one = tokenizer.config.max_context + tokenizer.config.patch, np.array([1])
    for past, length, ahead, num_future in (
        (10, 11, None, one),
        (10, -1, None, one),
        (too_long, too_long, None, one),
        (10, 10, None, one * 1000),
        (10, 10, None, np.array([1, 1])),
        (10, 10, Lines.of([np.ones(100)]), one),
        (10, 10, Lines(np.ones(2), one - 1, one * 3), one),
    ):
        with pytest.raises(ValueError, match="lines"):
            compiled(np.ones(past), np.array([length]), ahead, num_future)


def test_the_compiled_arcsinh_has_float32s_precision_at_every_size(instructions):
    tokenizer, compiled = cutters(instructions)
    patch, sizes = tokenizer.config.patch, np.geomspace(1e-30, 1e18, 2**15).astype(np.float32)
    values = np.concatenate([sizes, -sizes, np.linspace(-4, 4, 2**15, dtype=np.float32)]).astype(np.float64)
    lines = np.ones(len(values) // patch, np.int64)
    features, _ = compiled(values, lines * patch, None, lines)
    np.testing.assert_allclose(features[::3, patch : 2 * patch].ravel(), np.arcsinh(values), rtol=5e-7)
