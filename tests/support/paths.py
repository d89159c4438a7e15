"""Where the tests' checkpoints and data are."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SUNDIAL_TINY = ROOT / "tests/checkpoints/sundial-tiny"
TIMER_TINY = ROOT / "tests/checkpoints/timer-xl-tiny"
CHRONOS2_TINY = ROOT / "tests/checkpoints/chronos2-tiny"
DATA = Path(os.environ.get("AINODE_DATA", ROOT.parent / "shared/data"))


def data_file(name):
    """A public data set, which the repository does not hold."""
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not in $AINODE_DATA")
    return DATA / name


def skip_outside_ci(reason):
    """For what a contributor may lack but CI must have."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
