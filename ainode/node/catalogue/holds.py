"""Keeps a folder from being cleared away while some process uses it. A process that dies lets go by itself."""

from __future__ import annotations

import fcntl
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path


class Hold:
    """A shared lock, which follows the folder if that is renamed. It ends with `release`, or with this object."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self.release = weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def remove_if_unused(folder: Path) -> None:
    with suppress(OSError):  # A node holds the folder, or it belongs to another user.
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if folder.is_symlink():
                folder.unlink()
            else:
                shutil.rmtree(folder)
        finally:
            os.close(descriptor)
