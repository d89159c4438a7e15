"""The baseline: a model's own code, in process, at its defaults. `speed.py` runs it in the environment that it needs.

python -m benchmarks.authors MODEL FOLDER DTYPE SECONDS
"""

import json
import sys
import time

import numpy as np
import torch

from benchmarks.workloads import LOADS, ONE_CALL, fresh_series, peak_mib, summary


def load(model, folder, dtype):
    if model == "chronos2":
        from chronos import Chronos2Pipeline

        pipeline = Chronos2Pipeline.from_pretrained(folder, dtype=dtype)
        return lambda x, horizon: pipeline.predict(x[:, None], horizon)
    from sktime.libs.sundial import SundialForPrediction
    from sktime.libs.timer import TimerForPrediction

    kind, options = (SundialForPrediction, {"num_samples": 10}) if model == "sundial" else (TimerForPrediction, {})
    network = kind.from_pretrained(folder, torch_dtype=dtype)
    return lambda x, horizon: network.generate(x.to(dtype), max_new_tokens=horizon, **options)


def repeat(predict, batch, shape, seconds, at_least):
    latencies = []
    while len(latencies) < at_least or sum(latencies) < seconds:
        x = torch.tensor(np.stack([fresh_series(shape.context) for _ in range(batch)]), dtype=torch.float32)
        start = time.perf_counter()
        predict(x, shape.horizon)
        latencies.append(time.perf_counter() - start)
    return summary(latencies, batch / np.median(latencies)) | {"batch": batch}


def main(model, folder, dtype, seconds):
    predict, shape, seconds = load(model, folder, getattr(torch, dtype)), LOADS[model], float(seconds)
    result = {}
    try:
        repeat(predict, 1, ONE_CALL, 0, at_least=1)
        result["one"] = repeat(predict, 1, ONE_CALL, seconds, at_least=3)
        # Emulated bfloat16 would take minutes for each batch.
        if dtype == "float32" or torch.ops.mkldnn._is_mkldnn_bf16_supported():
            batches = (shape.clients // 4, shape.clients // 2, shape.clients)
            tried = [repeat(predict, batch, shape, seconds / 2, at_least=2) for batch in batches]
            result["load"] = max(tried, key=lambda each: each["per_s"])
    except (RuntimeError, TypeError) as error:
        if dtype == "float32":
            raise
        result["error"] = str(error).splitlines()[0]
    print(json.dumps(result | {"peak_mib": peak_mib()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
