#!/usr/bin/env bash
# Usage: stop-ainode.sh [--home DIR] [--config FILE]
# Stops the node that serves the home, found as by start-ainode.sh, and returns once it has drained and gone.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
export IOTDB_AINODE_HOME=${IOTDB_AINODE_HOME:-$ROOT}
[ -n "${AINODE_PYTHON:-}" ] || ensure_runtime

exec "${AINODE_PYTHON:-$VENV/bin/python}" -P - "$@" <<'PYTHON'
import argparse, os, signal, sys
from filelock import FileLock, Timeout
from ainode.cli.serve import PID_FILE
from ainode.config import load_settings
from ainode.errors import AinodeError

parser = argparse.ArgumentParser(prog="stop-ainode.sh")
parser.add_argument("--home")
parser.add_argument("--config")
try:
    settings = load_settings(**vars(parser.parse_args()))
except AinodeError as error:
    sys.exit(error.message)
pid_file = settings.system_dir / PID_FILE


def is_gone(within_s):
    """A pid file outlives a killed node, and its pid may be another process's by now. The lock does not."""
    try:
        with FileLock(pid_file.with_suffix(".lock"), timeout=within_s):
            return True
    except Timeout:
        return False


if not pid_file.exists() or is_gone(within_s=0):
    print(f"No node is running on {settings.home}.")
    sys.exit()
pid = int(pid_file.read_text())
os.kill(pid, signal.SIGTERM)
if not is_gone(within_s=settings.drain_timeout_s + 30):
    sys.exit(f"The node, process {pid}, has not stopped.")
print(f"Stopped the node on {settings.home}.")
PYTHON
