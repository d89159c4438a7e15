"""The cache's files: their names, their total size, and when they are out of date. Nothing here imports torch.

Every file is written under another name and then renamed, so several processes can share the folder without a lock.
"""

from __future__ import annotations

import errno
import hashlib
import os
import platform
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from ainode.atomic import atomic_write

if TYPE_CHECKING:
    from ainode.config import Settings

_PACKAGE = Path(__file__).parents[2]
_ABANDONED_S = 3600
"""A draft of this age was left by a process that was killed."""


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


@cache
def code_digest() -> str:
    """Changes with any file that has a say in how weights are packed, so no version number has to be kept up."""
    total = hashlib.blake2b(digest_size=12)
    for package in ("kernels", "models", "engine/disk_cache"):
        for folder, subfolders, names in os.walk(_PACKAGE / package):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(names):
                total.update(Path(folder, name).read_bytes())
    return total.hexdigest()


@cache
def processor() -> tuple[str, ...]:
    """The first processor's model and features, where the system tells them."""
    try:
        with open("/proc/cpuinfo") as info:
            first = info.read(8192).partition("\n\n")[0]
    except OSError:
        first = ""
    return platform.machine(), *re.findall(r"^(?:model name|flags|Features|CPU part)\s*:(.*)", first, re.MULTILINE)


@dataclass(frozen=True)
class CacheFolder:
    path: Path
    max_bytes: int

    @staticmethod
    def of(settings: Settings) -> CacheFolder:
        return CacheFolder(settings.system_dir / "cache", settings.disk_cache_mib * 2**20)

    def choice_file(self, setup: object) -> Path:
        return self.path / f"kernels-{digest(setup)}.json"

    def weights_file(self, model_folder: Path, setup: object) -> Path:
        return self.path / f"{_prefix(model_folder)}{digest(setup)}.safetensors"

    def forget(self, model_folder: Path) -> None:
        """Remove a model's packed weights, at every precision."""
        with suppress(OSError):
            for file in self.path.glob(f"{_prefix(model_folder)}*"):
                file.unlink(missing_ok=True)

    @contextmanager
    def writing(self, file: Path, num_bytes: int) -> Iterator[Path]:
        """Give a draft, which replaces `file` when the block ends. Raises OSError if there is no room for it.

        It does not wait for the disk, since readers check what they read and make a damaged file again.
        """
        if num_bytes > self.max_bytes:
            raise OSError(errno.EFBIG, f"{num_bytes / 2**20:.0f} MiB are more than ain_disk_cache_mib allows")
        self.path.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        self._shrink_to(self.max_bytes - num_bytes)
        if shutil.disk_usage(self.path).free < 2 * num_bytes:  # Leave room for a database on the same disk.
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        with atomic_write(file, disposable=True) as draft:
            yield draft
        self._shrink_to(self.max_bytes)  # Another process may have written meanwhile.

    def _shrink_to(self, num_bytes: int) -> None:
        """Remove abandoned drafts, and then the files that were used longest ago."""
        files = []
        for file in self.path.iterdir():
            with suppress(FileNotFoundError):
                stat = file.stat()
                if not file.name.startswith("."):
                    files.append((stat.st_mtime_ns, stat.st_size, file))
                elif time.time() - stat.st_mtime > _ABANDONED_S:
                    file.unlink()
        total = 0
        for _, size, file in sorted(files, reverse=True):
            total += size
            if total > num_bytes:
                file.unlink(missing_ok=True)


def _prefix(model_folder: Path) -> str:
    return f"weights-{digest(os.path.realpath(model_folder))}-"
