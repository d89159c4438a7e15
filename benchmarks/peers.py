"""Chronos-2's network on ONNX Runtime or OpenVINO, in process. `speed.py` runs it with those packages on the path.

python -m benchmarks.peers export FOLDER EXPORTS
python -m benchmarks.peers onnx|onnx_int8|openvino|openvino_bfloat16 EXPORTS THREADS

Only the network is timed, and it is compiled for the very shape that it is given.
"""

import os
import sys
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.workloads import ONE_CALL, answer_turns, real_series

# Both report their use to their makers by default. ONNX Runtime reads this when it is imported, and OpenVINO falls
# back on a stub that sends nothing if it cannot import its telemetry package.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

PATCH, TIME_SCALE = 16, 8192
NUM_FUTURE = ONE_CALL.horizon // PATCH
MAX_MEAN_ERROR = {"onnx": 1e-3, "openvino": 1e-3, "onnx_int8": 0.5, "openvino_bfloat16": 0.5}
"""From the authors' forecast, in standard deviations. It only shows that the peer runs the right network."""


def to_tokens(series):
    """[batch, context] to [batch, patches, 3 * patch]: the time, the scaled value, and whether that is known."""
    scaled = np.arcsinh((series - series.mean(1, keepdims=True)) / series.std(1, keepdims=True))
    ahead = np.zeros((len(series), ONE_CALL.horizon))
    times = np.tile(np.arange(-series.shape[1], ONE_CALL.horizon) / TIME_SCALE, (len(series), 1))
    features = times, np.hstack([scaled, ahead]), np.hstack([np.ones_like(scaled), ahead])
    return np.concatenate([each.reshape(len(series), -1, PATCH) for each in features], axis=-1).astype(np.float32)


def export(folder, exports):
    """Write the network in float32 and with dynamic int8, and what the authors' code gives for two series."""
    import torch
    from chronos import Chronos2Pipeline
    from onnxruntime.quantization import QuantType, quantize_dynamic

    class Network(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, tokens):
            model, batch = self.model, tokens.shape[0]
            h = model.input_patch_embedding(tokens)
            separator = model.shared.weight[model.config.reg_token_id].expand(batch, 1, -1)
            h = torch.cat([h[:, :-NUM_FUTURE], separator, h[:, -NUM_FUTURE:]], dim=1)
            h = model.encoder(h, group_ids=torch.arange(batch))[0]
            return model.output_patch_embedding(h[:, -NUM_FUTURE:])

    model = Chronos2Pipeline.from_pretrained(folder).model.eval().requires_grad_(False)
    series = np.stack([real_series(ONE_CALL.context) for _ in range(2)])
    series = (series - series.mean(1, keepdims=True)) / series.std(1, keepdims=True)
    forecast = model(torch.tensor(series, dtype=torch.float32), num_output_patches=NUM_FUTURE).quantile_preds
    np.savez(exports / "example.npz", series=series, forecast=forecast.numpy())
    names = {"input_names": ["tokens"], "output_names": ["patches"], "dynamic_axes": {"tokens": {0: "batch"}}}
    example = torch.from_numpy(to_tokens(series))
    torch.onnx.export(Network(model).eval(), (example,), exports / "float32.onnx", dynamo=False, **names)
    quantize_dynamic(exports / "float32.onnx", exports / "int8.onnx", weight_type=QuantType.QInt8)


@cache
def compile_network(peer, exports, threads, batch):
    file = exports / ("int8.onnx" if peer == "onnx_int8" else "float32.onnx")
    if peer.startswith("openvino"):
        import openvino

        core = openvino.Core()
        model = core.read_model(file)
        model.reshape([batch, ONE_CALL.context // PATCH + NUM_FUTURE, 3 * PATCH])
        settings = {
            "INFERENCE_PRECISION_HINT": "f32" if peer == "openvino" else "bf16",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,
        }
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda tokens: request.infer([tokens])[0]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_free_dimension_override_by_name("batch", batch)
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda tokens: session.run(None, {"tokens": tokens})[0]


def main(peer, exports, threads):
    def prepare(series, horizon):
        network, tokens = compile_network(peer, exports, threads, len(series)), to_tokens(series)
        return lambda: network(tokens)

    example = np.load(exports / "example.npz")
    patches = prepare(example["series"][:1], ONE_CALL.horizon)()[0].reshape(NUM_FUTURE, -1, PATCH)
    error = np.abs(np.sinh(patches.swapaxes(0, 1).reshape(-1, ONE_CALL.horizon)) - example["forecast"][0]).mean()
    if not error < MAX_MEAN_ERROR[peer]:
        raise RuntimeError(f"{peer} is {error:.3f} standard deviations from the authors' forecast")
    answer_turns("chronos2", prepare)


if __name__ == "__main__":
    if sys.argv[1] == "export":
        export(sys.argv[2], Path(sys.argv[3]))
    else:
        main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
