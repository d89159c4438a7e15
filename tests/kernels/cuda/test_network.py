"""A small network on the GPU's code, against the plain path. Each test also runs on every GPU that is present."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from ainode.blocks import ranges
from ainode.kernels import AttentionSpec, Groups, choose_kernels, plain_kernels
from ainode.kernels.cuda import network as gpu_network
from ainode.kernels.cuda import probe
from ainode.kernels.cuda.graphs import GraphedRows
from ainode.kernels.cuda.network import GpuKernels
from tests.support.device import GPUS, Recorder, counting, gpu_code_on_cpu, spans_of

SPEC, FEATURES = AttentionSpec(2, 12, 0.3, causal=True, rope_theta=100.0), 5
LADDER = (32, 64, 128)
everywhere = pytest.mark.parametrize("device", ["cpu", *GPUS])


@pytest.fixture(autouse=True)
def short_ladder_in_inference_mode(monkeypatch):
    monkeypatch.setattr(gpu_network, "LADDER", LADDER)
    with torch.inference_mode():
        yield


def kernels_on(device, precision="float32"):
    kernels = gpu_code_on_cpu(precision) if device == "cpu" else choose_kernels(device, precision)
    assert isinstance(kernels, GpuKernels)
    return kernels


def build(kernels, grouped=False, state_tokens=500):
    """Two layers, with attention across groups if there are any."""
    random, width = torch.Generator().manual_seed(0), SPEC.width
    shapes = (width, FEATURES), (3 * width, width), (width, width)
    embed, qkv, out = (kernels.linear(torch.randn(shape, generator=random) / shape[1] ** 0.5) for shape in shapes)

    def network(tokens, attention, *groups):
        h = embed(tokens)
        for layer, last in enumerate((False, True)):
            h = out(attention(qkv(h), layer, last), h[attention.wanted] if last else h)
            if groups:
                h = groups[layer](h, lambda x, across: out(across(qkv(x)), x))
        return h

    run = kernels.packed(network, SPEC, FEATURES, 0 if grouped else 2, grouped)
    if state_tokens is not None:
        run.warm_up(state_tokens * run.slab.token_bytes)
    return run


def step(lengths, grouped=False, seed=0):
    """Tokens, spans and groups. A group has the tokens of one pair of sequences at one position."""
    spans = spans_of(lengths, 2)
    tokens = np.random.default_rng(seed).standard_normal((sum(lengths), FEATURES), np.float32)
    if not grouped:
        return tokens, spans, None
    labels = np.repeat(np.arange(len(lengths)) // 2, lengths) * 1000 + spans.positions
    divisions = labels, labels[spans.wanted_tokens()]
    return tokens, spans, tuple(Groups(np.argsort(x), np.unique(x, return_counts=True)[1]) for x in divisions)


def rounds(run, all_lengths):
    """The outputs of rounds that each go on from the state of those before."""
    num_past, outputs = np.zeros(len(all_lengths[0]), np.int64), []
    totals = np.sum(all_lengths, axis=0)
    slots = run.slab.allocate(totals.sum())
    for seed, lengths in enumerate(all_lengths):
        own = slots[ranges(np.cumsum(totals) - totals, num_past + lengths)]
        outputs.append(run(step(lengths, seed=seed)[0], spans_of(lengths, 2, num_past, own))[0])
        num_past = num_past + lengths
    run.slab.release(slots)
    return torch.cat(outputs)


def assert_close(result, expected, tolerance=1e-4):
    assert result.shape == expected.shape
    assert ((result.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@everywhere
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize("grouped", [False, True])
def test_steps_on_and_beyond_the_ladder_agree_with_the_plain_path(device, precision, tolerance, grouped, caplog):
    run, plain = build(kernels_on(device, precision), grouped), build(plain_kernels(), grouped)
    for lengths in ([1], [7, 3, 9], [32], [33], [40, 1, 40, 17], [1] * 100, [100, 90]):
        for asked in (step(lengths), step(lengths, grouped)):
            assert_close(run(*asked)[0], plain(*asked)[0], tolerance)
    assert "no CUDA graph" not in caplog.text


@everywhere
def test_later_rounds_read_the_state_that_earlier_ones_kept(device):
    lengths = [[100, 3, 50], [1, 9, 2], [4, 4, 30], [70, 70, 1]]
    assert_close(rounds(build(kernels_on(device)), lengths), rounds(build(plain_kernels()), lengths))


@everywhere
@pytest.mark.parametrize("grouped", [False, True])
def test_a_nan_reaches_neither_a_neighbour_nor_the_next_step(device, grouped):
    run = build(kernels_on(device), grouped)
    tokens, *rest = step([5, 5, 6, 6], grouped)
    expected, spoiled = run(tokens, *rest)[0], tokens.copy()
    spoiled[:10] = np.nan
    result = run(spoiled, *rest)[0]
    assert result[:4].isnan().all()
    assert torch.equal(result[4:], expected[4:])
    assert torch.equal(run(tokens, *rest)[0], expected)


@everywhere
def test_a_step_does_not_overwrite_the_one_before_it(device):
    kernels, plain = kernels_on(device), build(plain_kernels())
    run, steps = build(kernels), [step([9, 4], seed=seed) for seed in range(3)]
    launched = [
        run(*each, extras=[np.full((2, 3), seed, np.float32), np.arange(seed)]) for seed, each in enumerate(steps)
    ]
    waits = [[kernels.download(each) for each in (output, *extras)] for output, extras in launched]
    for seed, (output, filled, counted) in enumerate(waits):
        assert_close(torch.from_numpy(output()), plain(*steps[seed])[0])
        assert (filled().tolist(), counted().tolist()) == (2 * [3 * [seed]], list(range(seed)))
    kernels.check_device()


@everywhere
def test_rows_are_replayed_on_new_input(device, caplog):
    kernels = kernels_on(device)
    double = kernels.rowwise(lambda x: 2 * x)
    double.warm_up(torch.zeros(1, 1, device=kernels.device))
    inputs = [[[3.0]], [[5.0]], [[8.0]] * 3, [[1.0]] * 200, [[1.0, 2.0]]]
    results = [double(torch.tensor(each, device=kernels.device)) for each in inputs]
    assert [each.tolist() for each in results] == [(2 * np.array(each)).tolist() for each in inputs]
    assert "no CUDA graph" not in caplog.text


def test_the_ladder_is_captured_at_load_largest_first_and_serves_mixed_traffic():
    recorder, random = Recorder(), np.random.default_rng(0)
    run = build(gpu_code_on_cpu(capture=recorder), grouped=True)
    before = recorder.num_replays
    for index in range(20):
        run(*step(random.integers(1, 20, random.integers(1, 7)), grouped=index % 2))
    assert recorder.captured_rows == [128, 128, 64, 64, 32, 32]
    assert recorder.num_replays == before + 20


def test_a_graph_that_captured_nothing_is_refused(caplog):
    kernels = gpu_code_on_cpu(capture=lambda function: (lambda: None, function()))
    double = kernels.rowwise(lambda x: 2 * x)
    double.warm_up(torch.zeros(1))
    assert [float(double(torch.tensor([x]))) for x in (3.0, 5.0, 8.0)] == [6, 10, 16]
    assert_close(build(kernels)(*step([9, 4]))[0], build(plain_kernels())(*step([9, 4]))[0])
    assert caplog.text.count("a replay on new input differs") == len(GraphedRows.LADDER) + 2 * len(LADDER)


@pytest.mark.parametrize(("num_failures", "captured"), [(2, [128, 128, 64, 64, 32, 32]), (3, [128, 64, 64, 32, 32])])
def test_a_passing_failure_costs_one_graph_at_most(num_failures, captured):
    recorder, failures = Recorder(), iter(range(num_failures))

    def capture(function):
        if next(failures, None) is not None:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return recorder(function)

    run = build(gpu_code_on_cpu(capture=capture))
    assert recorder.captured_rows == captured
    assert_close(run(*step([100]))[0], build(plain_kernels())(*step([100]))[0])


def test_a_step_that_needs_no_state_leaves_the_slab_alone():
    recorder = Recorder()
    run = build(gpu_code_on_cpu(capture=recorder))
    before = recorder.num_replays
    run.slab.tensor.fill_(7)
    run(*step([9, 4]))
    assert recorder.num_replays == before + 1
    assert (run.slab.tensor == 7).all()


def test_graphs_pause_while_the_slab_has_outgrown_its_tensor():
    recorder = Recorder()
    run, plain = build(gpu_code_on_cpu(capture=recorder), state_tokens=20), build(plain_kernels())
    for lengths, num_replays in (([[30], [2]], 0), ([[10], [2]], 2)):
        before = recorder.num_replays
        assert_close(rounds(run, lengths), rounds(plain, lengths))
        assert recorder.num_replays == before + num_replays


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("state_tokens", [None, 500], ids=["direct", "graphs"])
def test_a_call_makes_one_upload_and_one_download_and_its_operations_do_not_grow(grouped, state_tokens):
    kernels, seen = gpu_code_on_cpu(), []
    run = build(kernels, grouped, state_tokens)
    for lengths in ([3, 4], [1, 2, 3, 4, 5] * 8):
        tokens, spans, groups = step(lengths, grouped)
        if not grouped:
            spans = replace(spans, slots=run.slab.allocate(len(tokens)))
        with counting() as counts:
            kernels.download(run(tokens, spans, groups, extras=[tokens])[0])()
        seen.append(counts)
    assert seen[0] == seen[1]
    assert (seen[0].num_uploads, seen[0].reads) == (1, 1)


def test_the_counter_sees_operations_grow_on_the_plain_path():
    run, totals = build(plain_kernels()), []
    for lengths in ([3, 4], [1, 2, 3, 4, 5]):
        with counting() as counts:
            run(*step(lengths))
        totals.append(counts.operations.total())
    assert totals[0] < totals[1]


def test_a_fused_attention_that_is_absent_or_wrong_is_passed_over(monkeypatch, caplog):
    def absent(*_):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")

    assert "flash" in gpu_code_on_cpu("float16").name
    monkeypatch.setattr(probe, "flash_attention", absent)
    assert "memory-efficient" in gpu_code_on_cpu("float16").name

    right, plain = probe.efficient_attention, plain_kernels()
    monkeypatch.setattr(probe, "efficient_attention", lambda *args: right(*args[:-1], replace(args[-1], causal=False)))
    assert probe.with_fused_attention(plain, Recorder) is plain
    assert "no fused attention passed its check" in caplog.text


def test_a_shortage_of_memory_does_not_rule_a_fused_attention_out(monkeypatch):
    monkeypatch.setattr(probe, "flash_attention", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    with pytest.raises(torch.OutOfMemoryError):
        gpu_code_on_cpu("float16")
