"""The kernels for processors that this one is not: NEON under qemu, and VNNI with its two instructions emulated."""

import ctypes
import os
import platform
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from ainode.kernels import AttentionSpec, Slab, cpu
from ainode.kernels.attention import PlainAttention
from ainode.kernels.cpu.attention import PackedAttention
from ainode.kernels.cpu.linear import _Map
from ainode.kernels.cpu.normal import plain_normals, ziggurat
from ainode.kernels.cpu.packing import pack
from ainode.kernels.cpu.patches import _Format
from ainode.kernels.linear import plain_layer_norm
from ainode.models.chronos2.read_out import plain_read_out
from ainode.models.chronos2.tokens import Tokenizer
from tests.support.device import spans_of
from tests.support.linear import ERROR, by_definition, parallel_rows, random_dense, with_usual_inputs
from tests.support.native import needs, tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(platform.machine() != "x86_64" or platform.system() != "Linux", reason="for Linux on x86-64"),
]
HERE, ARM_ROOT, ADDRESS = Path(__file__).parent, Path("/usr/aarch64-linux-gnu"), 1 << 36


class Arm:
    instructions = cpu.NEON

    def __init__(self, folder):
        import hatch_build

        self.library, self.program, self.image = folder / cpu.NEON.file, folder / "call", folder / "image"
        processor = hatch_build.LIBRARIES["aarch64"][cpu.NEON.file]
        hatch_build.compile_library(cpu.FOLDER, "aarch64", processor, self.library)
        build = [*hatch_build.compiler("aarch64"), "-O2", f"-DADDRESS={ADDRESS}", HERE / "call.c", "-o", self.program]
        subprocess.run(build, check=True)

    def call(self, function, arguments, tensors, structure=None):
        """Copies the tensors and the structure into the image and back, and moves the pointers to them."""
        regions = [(each.data_ptr(), each.nbytes) for each in tensors]
        regions += [(ctypes.addressof(structure), ctypes.sizeof(structure))] if structure else []
        offsets = np.cumsum([0, *(size + -size % 64 for _, size in regions)]).tolist()

        def moved(word):
            inside = (
                ADDRESS + at + word - a for (a, size), at in zip(regions, offsets, strict=False) if 0 <= word - a < size
            )
            return next(inside, word)

        image = np.memmap(self.image, np.uint8, "w+", shape=offsets[-1])
        for (address, size), offset in zip(regions, offsets, strict=False):
            ctypes.memmove(image.ctypes.data + offset, address, size)
        if structure:
            words = image[offsets[-2] :].view(np.int64)
            words[:] = [moved(word) for word in words.tolist()]
        command = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", ARM_ROOT, self.program, self.library, function]
        subprocess.run([*command, self.image, *(str(moved(each)) for each in arguments)], check=True)
        for tensor, offset in zip(tensors, offsets, strict=False):
            ctypes.memmove(tensor.data_ptr(), image.ctypes.data + offset, tensor.nbytes)


class Vnni:
    instructions = cpu.VNNI

    def __init__(self, folder):
        import hatch_build

        file = folder / cpu.VNNI.file
        hatch_build.compile_library(cpu.FOLDER, "x86_64", "x86_64_v4", file, "-include", HERE / "vnni.h")
        self.library = ctypes.CDLL(str(file))

    def call(self, function, arguments, tensors, structure=None):
        assert getattr(self.library, function)(*map(ctypes.c_int64, arguments), 2)


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    if not (os.environ.get("CI") or (shutil.which("qemu-aarch64") and (ARM_ROOT / "lib").exists())):
        pytest.skip("needs the Debian packages qemu-user and libc6-arm64-cross")
    return Arm(tmp_path_factory.mktemp("arm"))


@pytest.fixture(scope="module", params=["NEON", pytest.param("VNNI", marks=needs(cpu.AVX512))])
def processor(request, tmp_path_factory):
    return request.getfixturevalue("arm") if request.param == "NEON" else Vnni(tmp_path_factory.mktemp("vnni"))


def multiply(processor, dense, bits, x, residual):
    packed = pack(dense, bits, processor.instructions)
    values = {name: value for name, value in packed.values.items() if name not in ("kernel", "instructions")}
    structure = _Map(**{name: each.data_ptr() for name, each in packed.tensors.items()}, **values)
    y = torch.full_like(residual, torch.nan)
    arguments = [ctypes.addressof(structure), x.data_ptr(), residual.data_ptr(), y.data_ptr(), len(x)]
    processor.call(packed.values["kernel"], arguments, [*packed.tensors.values(), x, residual, y], structure)
    return y


@pytest.mark.parametrize("bits", [16, 12, 8])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "norm", "activation"),
    [(1, 5, 9, None, None), (5, 70, 300, "layer", "swiglu"), (14, 33, 768, "rms", "relu"), (61, 40, 520, None, "silu")],
)
def test_products_agree_with_the_definition(processor, bits, rows, outputs, inputs, norm, activation):
    dense = random_dense(outputs, inputs, norm, activation)
    x, residual = torch.randn(rows, inputs) + 0.5, torch.randn(rows, outputs)
    expected = by_definition(dense, x)
    result = multiply(processor, dense, bits, x, residual)
    assert (result - residual - expected).norm() <= ERROR[bits] * expected.norm()
    assert torch.equal(result[-1:], multiply(processor, dense, bits, x[-1:], residual[-1:]))


@pytest.mark.parametrize("bits", [16, 12, 8])
def test_no_input_overflows_a_sum_and_a_bad_one_spoils_only_its_row(processor, bits):
    dense, x, bound = parallel_rows(3072)
    x[7, 100] = torch.nan
    error = (multiply(processor, dense, bits, x, torch.zeros_like(bound)) - x @ dense.weight.T).abs()
    assert (error <= ERROR[bits] * bound + 1e-6).all(dim=1).tolist() == [row != 7 for row in range(len(x))]


def test_a_product_with_its_usual_inputs_agrees_with_the_definition(processor):
    dense, x = with_usual_inputs(600, 700)
    expected = by_definition(dense, x)
    result = multiply(processor, dense, 8, x, torch.zeros_like(expected))
    assert (result - expected).norm() <= ERROR[8] / 4 * expected.norm()


def test_the_sparse_product_agrees_with_the_definition(processor):
    dense = replace(random_dense(150, 333), sparse=True)
    x, residual = (torch.randn(19, 333) - 1).relu(), torch.randn(19, 150)
    result = multiply(processor, dense, 16, x, residual)
    torch.testing.assert_close(result, by_definition(dense, x) + residual, atol=1e-3, rtol=0)


@needs(cpu.AVX2)
@pytest.mark.parametrize(("head_dim", "causal"), [(64, False), (6, True)])
@torch.inference_mode()
def test_attention_on_arm_agrees_with_the_plain_one(arm, head_dim, causal):
    spec, device = AttentionSpec(3, head_dim, 0.2, causal, rope_theta=100.0), torch.device("cpu")
    slab = Slab(1, spec.width, device)
    spans = spans_of(np.array([39, 1, 7]), np.array([6, 1, 2]), np.array([0, 20, 3]), slab.allocate(70))
    slab.tensor.normal_(generator=torch.manual_seed(0))
    qkv, out = torch.randn(47, 3 * spec.width), torch.empty(47, spec.width)
    plan = PackedAttention(spec, spans, slab, cpu.AVX2)  # The plan is the same for every processor.
    tensors = [qkv, out, slab.tensor, plan._rotation, torch.from_numpy(plan._arrays), torch.from_numpy(plan._tables)]
    arm.call("attention", [plan.address, qkv.data_ptr(), out.data_ptr(), 0, 0], tensors, plan._layout)
    state = slab.tensor.clone()
    torch.testing.assert_close(out, PlainAttention(spec, spans, slab, device)(qkv), atol=3e-5, rtol=1e-5)
    torch.testing.assert_close(state, slab.tensor)


def test_layer_norm_on_arm_agrees_with_the_plain_one(arm):
    torch.manual_seed(0)
    tensors = x, scale, shift, y = torch.randn(12, 37), torch.randn(3, 37), torch.randn(3, 37), torch.empty(12, 37)
    arm.call("layer_norm", [*(each.data_ptr() for each in tensors), 12, 37, 4, 37], tensors)
    torch.testing.assert_close(y, plain_layer_norm(x, scale, shift, 1e-5))


def test_normal_numbers_on_arm_are_numpys(arm):
    keys = [(0, 7), (3, 2**63 - 1)]
    tensors = _, _, out = torch.from_numpy(ziggurat()), torch.tensor(keys), torch.empty(2, 50_000)
    arm.call("normals", [*(each.data_ptr() for each in tensors), *out.shape], tensors)
    np.testing.assert_array_equal(out, plain_normals(keys, 50_000))


def test_chronos2s_tokens_on_arm_are_the_plain_ones(arm):
    tokenizer = Tokenizer(tiny("chronos2").config)
    past, lengths, num_future = np.random.default_rng(0).normal(0, 9, 100), np.array([37, 63]), np.array([1, 2])
    past[::7] = np.nan
    expected, spans = tokenizer.plain_cut(past, lengths, None, num_future)
    blank, *given = map(torch.from_numpy, (tokenizer._blank, past, lengths, num_future))
    made = [torch.empty(expected.shape), *(torch.empty(size, dtype=torch.int64) for size in (len(expected), 2))]
    layout = _Format(blank.data_ptr(), tokenizer.config.patch, tokenizer._max_past, 2, True)
    pointers = [ctypes.addressof(layout), *(each.data_ptr() for each in given + made), 0, 0]
    arm.call("cut_patches", [*pointers, 2, len(past), 0, len(expected)], [blank, *given, *made], layout)
    np.testing.assert_allclose(made[0], expected, rtol=1e-6)
    np.testing.assert_array_equal(made[1], spans.positions)


def test_chronos2s_quantiles_on_arm_are_the_plain_ones(arm):
    patches, out = torch.randn(2, 3, 5, 11, generator=torch.manual_seed(0)), torch.empty(2, 2, 33, dtype=torch.float64)
    centre, spread, places = torch.tensor([[[5], [-1]], [[2], [0.5]], [[2], [0.25]]], dtype=torch.float64)
    tensors = patches, out, centre, spread, places
    arm.call("read_quantiles", [*(each.data_ptr() for each in tensors), 2, *patches.shape, 1], tensors)
    levels, wanted = (0.1, 0.3, 0.5, 0.7, 0.9), (0.5, 0.15)
    np.testing.assert_allclose(
        out, plain_read_out(levels, True, patches.numpy(), wanted, centre.numpy(), spread.numpy())
    )
