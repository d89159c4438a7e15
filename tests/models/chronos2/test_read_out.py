import numpy as np
import pytest

from ainode.kernels.cpu.quantiles import CompiledQuantiles
from ainode.models.chronos2.read_out import fastest_read_out, plain_read_out
from tests.support.native import INSTRUCTION_SETS


def case(shape):
    """Levels, and patches that have ties, infinities and NaN among them, with their centres and spreads."""
    random = np.random.default_rng(0)
    patches = random.standard_normal(shape).astype(np.float32).round(1)
    for odd in np.nan, np.inf, -np.inf:
        patches[random.random(shape) < 0.01] = odd
    levels = tuple(np.linspace(0.01, 0.99, shape[2]).tolist())
    return levels, patches, *random.uniform(1, 100, (2, shape[0], 1))


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize("shape", [(1, 1, 1, 5), (7, 6, 21, 16), (3, 2, 3, 37), (2, 1, 64, 9)])
@pytest.mark.parametrize("squashed", [True, False])
@np.errstate(all="ignore")
def test_the_compiled_read_out_agrees_with_the_plain_one(instructions, shape, squashed):
    levels, patches, centre, spread = case(shape)
    compiled = CompiledQuantiles(instructions, levels, squashed)
    for given in patches, patches[..., ::-1]:
        for wanted in (levels[-1], levels[0]), (0.333, 0.985, 0.011):
            expected = plain_read_out(levels, squashed, given, wanted, centre, spread)
            np.testing.assert_allclose(compiled(given, wanted, centre, spread), expected, rtol=1e-13, atol=1e-12)


@np.errstate(all="ignore")
def test_more_levels_than_the_kernel_takes_are_read_too():
    levels, patches, centre, spread = case((2, 1, 65, 9))
    medians = np.sinh(np.sort(patches, axis=2)[:, 0, 32].astype(np.float64)) * spread + centre
    np.testing.assert_allclose(fastest_read_out(levels, True)(patches, (0.5,), centre, spread)[:, 0], medians)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
def test_a_wrong_shape_or_level_never_reaches_the_compiled_code(instructions):
    levels, patches, centre, spread = case((3, 2, 5, 8))
    compiled = CompiledQuantiles(instructions, levels, True)
    for arguments in (patches[:, :, 1:], (0.5,), centre), (patches, (0.5,), centre[1:]), (patches, (np.nan,), centre):
        with pytest.raises(ValueError, match="level"):
            compiled(*arguments, spread)
