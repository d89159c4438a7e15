"""Compiles the AVX2 kernels into the wheel, with the C compiler that the `ziglang` build requirement brings."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "ainode/kernels/avx2/libavx2.so"
FLAGS = "-target x86_64-linux-gnu.2.17 -mcpu=x86_64_v3 -O3 -fno-math-errno -fvisibility=hidden -shared -fPIC -s -Wall"


class KernelBuild(BuildHookInterface):
    def initialize(self, version, build_data):
        if importlib.util.find_spec("ziglang") is None:  # Another platform, where torch's kernels serve.
            return
        library = Path(self.root, LIBRARY)
        fresh = library.with_suffix(".new.so")
        compiler = [sys.executable, "-m", "ziglang", "cc", *FLAGS.split()]
        subprocess.run([*compiler, *sorted(library.parent.glob("*.c")), "-o", fresh], check=True)
        fresh.replace(library)  # A running node keeps the file that it has mapped.
        build_data["artifacts"].append(f"/{LIBRARY}")
        build_data.update(pure_python=False, tag="py3-none-linux_x86_64")
