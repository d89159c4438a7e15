"""The node over Thrift against the models' own code and this machine's ceilings, all in one run. Linux only.

scripts/benchmark speed [--seconds 8] [--models chronos2] [--skip sql] [--plot docs/speed.png]

Every input is fresh and every cache is off. Sundial and Timer-XL have random weights of the real size, unless
--published is given. Run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from ainode.config import Settings
from ainode.kernels import choose_kernels
from ainode.models.random_weights import write_random_checkpoint
from ainode.node.catalogue import Catalogue
from benchmarks import ceilings, serving, speed_report, sql
from benchmarks.workloads import LOADS, ONE_CALL, processor

AUTHORS_PACKAGES = ["sktime==1.3.0", "transformers==4.40.1", f"torch=={torch.__version__.split('+')[0]}"]
"""Sundial's and Timer-XL's own code, as sktime ships it. It fails on current transformers."""
PARTS = ("authors", "basic", "int8", "serving", "sql")


def prepare_home(home, models, published):
    """The folder of each model, which the node on `home` serves under its built-in id."""
    settings = Settings(home)
    for model in models:
        if model != "chronos2" and not published:
            write_random_checkpoint(settings.models_dir / "builtin" / model, model)
    return {model: Catalogue(settings).fetch(model).folder for model in models}


def authors_python(model):
    if model == "chronos2":
        return sys.executable
    uv = Path(sys.executable).with_name("uv")
    environment = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ainode/authors"
    subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, environment], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", environment, *AUTHORS_PACKAGES], check=True)
    return environment / "bin/python"


def run_authors(model, folder, dtype, seconds):
    command = [authors_python(model), "-m", "benchmarks.authors", model, folder, dtype, str(seconds)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60 + 15 * seconds)
    except subprocess.TimeoutExpired as error:
        return {"error": f"not done in {error.timeout:.0f} s"}
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def measure_model(home, model, folder, seconds, parts):
    results = {
        "gflop": dict(zip(("one", "load"), ceilings.useful_gflop(folder, (ONE_CALL, LOADS[model])), strict=True))
    }
    if "authors" in parts:
        results["authors"] = run_authors(model, folder, "float32", seconds)
    results["node"] = serving.measure_node(home, model, seconds, mixed=True)
    if "int8" in parts:
        results["int8"] = serving.measure_node(home, model, seconds, precision="int8")
    if "basic" in parts:
        results["basic"] = serving.measure_node(home, model, seconds, mixed=True, batcher="basic")
    if "authors" in parts:
        results["authors bfloat16"] = run_authors(model, folder, "bfloat16", seconds)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=8, help="for each measurement")
    parser.add_argument("--models", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=[])
    parser.add_argument("--published", action="store_true", help="download Sundial's and Timer-XL's own weights")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--json", type=Path, help="write the raw figures here")
    arguments = parser.parse_args()
    parts = set(PARTS) - set(arguments.skip)

    precisions = {"float32", choose_kernels().precision, *({"int8"} & parts)}
    run = {"processor": processor(), "cores": torch.get_num_threads(), "torch": torch.__version__, "models": {}}
    run |= {"gflops": dict.fromkeys(precisions, 0), "gb_per_s": ceilings.gigabytes_per_s()}
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        for model, folder in prepare_home(home, arguments.models, arguments.published).items():
            print(f"Measuring {model}...", file=sys.stderr)
            # A ceiling is the best seen at any point of the run, so that a slow spell cannot flatter the shares.
            run["gflops"] = {each: max(best, ceilings.gflops(each)) for each, best in run["gflops"].items()}
            run["models"][model] = measure_model(home, model, folder, arguments.seconds, parts)
        if "serving" in parts:
            run["serving"] = serving.measure_serving(home, arguments.models[-1], arguments.seconds)
        if "sql" in parts:
            run["sql"] = sql.measure(home, arguments.models[-1])
    if arguments.json:
        arguments.json.write_text(json.dumps(run, indent=1))
    print(speed_report.markdown(run))
    if arguments.plot:
        speed_report.plot(run, arguments.plot)


if __name__ == "__main__":
    main()
