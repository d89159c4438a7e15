import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ainode.kernels import cpu
from ainode.kernels.cpu.linear import IntegerLinear, integer_linear
from ainode.kernels.cpu.norm import CompiledLayerNorm
from ainode.kernels.cpu.packing import PackedWeights, pack
from ainode.kernels.linear import Dense, UsualInputs, plain_layer_norm
from ainode.kernels.probe import TOLERANCE, candidates
from tests.support.linear import ERROR, by_definition, parallel_rows, random_dense, with_usual_inputs
from tests.support.native import INSTRUCTION_SETS

CANDIDATES = {f"{each.precision} on {each.name}": each for each in candidates(torch.device("cpu"))}


@pytest.mark.parametrize("name", CANDIDATES)
@settings(max_examples=30)
@given(
    rows=st.integers(1, 32),
    outputs=st.integers(1, 70),
    inputs=st.integers(8, 200),
    norm=st.sampled_from([None, "rms", "layer"]),
    activation=st.sampled_from([None, "relu", "silu", "swiglu"]),
    residual=st.booleans(),
)
def test_every_kernel_agrees_with_the_definition(name, rows, outputs, inputs, norm, activation, residual):
    candidate, dense = CANDIDATES[name], random_dense(outputs, inputs, norm, activation)
    try:
        candidate.make(random_dense(16, 64))
    except (OSError, RuntimeError, AttributeError) as error:
        pytest.skip(f"not on this processor: {str(error)[:60]}")
    x, added = torch.randn(rows, inputs) + 0.5, torch.randn(rows, outputs) if residual else None
    expected = by_definition(dense, x) + (added if residual else 0)
    tolerance = 4 * TOLERANCE[candidate.precision]
    torch.testing.assert_close(candidate.make(dense)(x, added), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize("bits", [16, 12, 8])
class TestIntegers:
    @pytest.mark.parametrize("inputs", [64, 768, 3072])
    def test_no_input_overflows_a_sum(self, instructions, bits, inputs):
        dense, x, bound = parallel_rows(inputs)
        error = integer_linear(dense, bits, instructions)(x) - x @ dense.weight.T
        assert (error.abs() <= ERROR[bits] * bound + 1e-6).all()

    def test_outliers_in_the_inputs_or_the_weights_do_not_add_to_the_error(self, instructions, bits):
        dense, x = random_dense(96, 768), torch.randn(61, 768)
        x[torch.arange(61), torch.arange(61) * 7] = 30
        dense.weight[torch.arange(96), torch.arange(96) * 5] = 1
        expected = by_definition(dense, x)
        assert (integer_linear(dense, bits, instructions)(x) - expected).norm() <= ERROR[bits] / 2 * expected.norm()

    def test_a_row_gets_the_same_bits_in_any_batch_on_any_threads(self, instructions, bits):
        linear, x = integer_linear(random_dense(200, 3000, "layer", "silu"), bits, instructions), torch.randn(131, 3000)
        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(3)
            together = linear(x)
            torch.set_num_threads(1)
            assert torch.equal(together, torch.cat([linear(row[None]) for row in x]))
        finally:
            torch.set_num_threads(threads)

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    @pytest.mark.parametrize("column", [0, 2, 99])
    def test_a_bad_value_spoils_its_own_row_only(self, instructions, bits, bad, column):
        x = torch.randn(7, 100)
        x[3, column], x[5] = bad, 0
        finite = integer_linear(random_dense(40, 100, None, "relu"), bits, instructions)(x).isfinite().all(dim=1)
        assert finite.tolist() == [row != 3 for row in range(7)]

    def test_a_wrong_shape_never_reaches_the_compiled_code(self, instructions, bits):
        linear = integer_linear(random_dense(16, 64), bits, instructions)
        for arguments in (
            [torch.zeros(2, 63)],
            [torch.zeros(2, 64).double()],
            [torch.zeros(2, 64), torch.zeros(1, 16)],
        ):
            with pytest.raises(ValueError, match="expected float32"):
                linear(*arguments)

    def test_stored_weights_give_the_same_bits(self, instructions, bits):
        linear, x = integer_linear(random_dense(40, 100, "rms", "relu"), bits, instructions), torch.randn(7, 100)
        tensors = {name: each.clone() for name, each in linear.packed.tensors.items()}
        values = json.loads(json.dumps(linear.packed.values, allow_nan=False))
        assert torch.equal(IntegerLinear(PackedWeights(tensors, values))(x), linear(x))


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
class TestUsualInputs:
    def test_they_cut_the_error_and_the_work(self, instructions):
        dense, x = with_usual_inputs(100, 700)
        knowing, blind = (integer_linear(each, 8, instructions) for each in (dense, replace(dense, usual_inputs=None)))
        errors = [(each(x) - by_definition(dense, x)).norm() for each in (knowing, blind)]
        assert errors[0] < errors[1] / 2
        assert [each.packed.values["padded_inputs"] for each in (knowing, blind)] == [256, 768]

    def test_unusual_rows_are_still_right(self, instructions):
        dense, x = with_usual_inputs(600, 700)
        x = torch.cat([-x, torch.randn_like(x), 1e6 * x])
        expected = by_definition(dense, x)
        errors = (integer_linear(dense, 8, instructions)(x) - expected).norm(dim=1)
        assert (errors <= ERROR[8] * expected.norm(dim=1)).all()

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    @pytest.mark.parametrize("column", [0, 1, 698])
    def test_a_bad_value_spoils_its_row_even_in_an_input_that_is_left_out(self, instructions, bad, column):
        dense, x = with_usual_inputs(40, 700, rows=3)
        x[1, column] = bad
        assert integer_linear(dense, 8, instructions)(x).isfinite().all(dim=1).tolist() == [True, False, True]

    def test_errors_of_the_weights_cancel_along_the_directions_that_the_matrix_reads(self, instructions):
        torch.manual_seed(0)
        directions = torch.randn(16, 256)
        weight, x = torch.randn(512, 16) @ directions, torch.randn(200, 16) @ directions
        usual = UsualInputs(torch.zeros(256), torch.ones(256))
        # Half as many outputs are too few to be rounded in turn.
        in_turn, plain = (
            integer_linear(Dense(each, usual_inputs=usual), 8, instructions) for each in (weight, weight[:256])
        )
        errors = [(each(x)[:, :256] - x @ weight[:256].T).norm() for each in (in_turn, plain)]
        assert errors[0] < 0.85 * errors[1]


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
class TestSparse:
    @settings(max_examples=30)
    @given(
        rows=st.integers(1, 20),
        outputs=st.integers(1, 300),
        inputs=st.integers(1, 300),
        threshold=st.sampled_from([-9, 1.5, 9]),
        size=st.sampled_from([1e-9, 1, 1e9]),
    )
    def test_agrees_with_the_definition(self, instructions, rows, outputs, inputs, threshold, size):
        dense = random_dense(outputs, inputs)
        dense = replace(dense, weight=dense.weight * size, sparse=True)
        x, added = torch.randn(rows, inputs), torch.randn(rows, outputs)
        x = x * (x > threshold) / size
        error = integer_linear(dense, 16, instructions)(x, added) - added - by_definition(dense, x)
        assert (error.abs() <= 2**-11 * x.norm(dim=1, keepdim=True) * dense.weight.norm(dim=1) + 1e-5).all()

    @pytest.mark.parametrize("inputs", [64, 3072])
    def test_no_input_overflows_a_sum(self, instructions, inputs):
        dense, x, bound = parallel_rows(inputs)
        error = integer_linear(replace(dense, sparse=True), 16, instructions)(x) - x @ dense.weight.T
        assert (error.abs() <= ERROR[16] * bound + 1e-6).all()

    @pytest.mark.parametrize("rows", [9, 41, 131])  # Few rows, a full band and later bands each prefetch their own way.
    def test_a_row_depends_on_no_other(self, instructions, rows):
        linear = integer_linear(replace(random_dense(300, 3000), sparse=True), 16, instructions)
        x = (torch.randn(rows, 3000) - 1.4).relu()
        x[3, 5], x[4, 2999], x[6], x[7, 300:2900] = torch.nan, torch.inf, 0, 0
        together = linear(x)
        assert together.isfinite().all(dim=1).tolist() == [row not in (3, 4) for row in range(rows)]
        assert torch.equal(together[5:], torch.cat([linear(row[None]) for row in x[5:]]))


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@settings(max_examples=30)
@given(runs=st.integers(1, 4), run=st.integers(1, 11), width=st.integers(4, 70), transposed=st.booleans())
def test_the_compiled_layer_norm_agrees_with_the_plain_one(instructions, runs, run, width, transposed):
    torch.manual_seed(0)
    x, (scale, _, shift) = torch.randn(runs * run, width) + 3, torch.randn(runs, 3, width).unbind(1)
    scale = scale.T.contiguous().T if transposed else scale
    compiled = CompiledLayerNorm(instructions)
    torch.testing.assert_close(
        compiled(x, scale, shift, 1e-5), plain_layer_norm(x, scale, shift, 1e-5), atol=3e-5, rtol=0
    )
    with pytest.raises(ValueError, match="expected float32"):
        compiled(x, scale, shift[:, 1:], 1e-5)


def test_errors_that_are_passed_on_never_make_a_lane_too_long_for_its_16_bit_sum():
    dense, _ = with_usual_inputs(1600, 512)
    packed = pack(dense, 8, cpu.AVX2)
    groups = packed.tensors["panels"].view(-1, 8 * 8 * 64 + 64)[:, :-64].float() - cpu.AVX2.weight_offset
    lengths = groups.reshape(-1, 8, 32, 2).square().sum(dim=(1, 3)).sqrt()
    assert 0.98 * 2**15 < lengths.max() * (packed.values["max_length"] + 2) < 2**15
