#!/usr/bin/env bash
# Usage: start-ainode.sh [-d] [flags of `ainode serve`]
# Serves the home $IOTDB_AINODE_HOME, by default this checkout. -d leaves it running in the background.
# $AINODE_PYTHON may name a Python that has ainode installed, in place of the checkout's own environment.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
export IOTDB_AINODE_HOME=${IOTDB_AINODE_HOME:-$ROOT}

background=false
while [[ ${1:-} == -[dn] ]]; do # Apache's script takes -n, and ignores it too.
    [ "$1" = -n ] || background=true
    shift
done
[ -n "${AINODE_PYTHON:-}" ] || ensure_runtime
serve=("${AINODE_PYTHON:-$VENV/bin/python}" -P -m ainode serve "$@")
$background || exec "${serve[@]}"

# The node's output is relayed until its ports are open, so that a start that fails is seen to fail.
# From then on it is thrown away: the node keeps a log of its own.
exec 3< <(trap '' HUP && exec "${serve[@]}" </dev/null 2>&1)
while IFS= read -r line <&3; do
    echo "$line" >&2
    if [[ $line == *"serves Thrift on port"* ]]; then
        nohup cat <&3 >/dev/null 2>&1 &
        exit 0
    fi
done
exit 1
