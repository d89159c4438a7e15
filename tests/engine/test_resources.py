import math

import pytest

from ainode.engine.resources import container_free_bytes, container_processors

VERSION_2 = {
    "memory.max": "1000\n",
    "memory.current": "700\n",
    "memory.stat": "active_file 50\ninactive_file 100\n",
    "cpu.max": "150000 100000\n",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.usage_in_bytes": "700\n",
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100\n",
    "cpu/cpu.cfs_quota_us": "150000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
}
UNLIMITED = {"memory.max": "max\n", "memory.current": "700\n", "cpu.max": "max 100000\n"}


@pytest.mark.parametrize(
    ("files", "expected"), [(VERSION_2, (400, 1.5)), (VERSION_1, (400, 1.5)), (UNLIMITED, (math.inf, math.inf))]
)
def test_a_containers_limits_are_read(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (container_free_bytes(tmp_path), container_processors(tmp_path)) == expected
