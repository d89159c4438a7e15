"""Writes a file so that a reader, a crash or a full disk finds the old contents or the new, and never a part."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_write(path: Path, scratch: Path | None = None, *, disposable: bool = False) -> Iterator[Path]:
    """Give a draft to write to, which replaces `path` when the block ends, or is removed if the block fails.

    The draft has the suffix of `path`, for libraries that choose a format by it. A symbolic link is followed, and an
    existing file keeps its permissions. What cannot be replaced is written in place: a pipe, a device, a file that is
    mounted into a container, or one in a read-only folder.

    The draft lies beside the file, or in `scratch`: a folder on the same file system that the caller clears of what a
    killed process has left.

    A `disposable` file is a cache's. It is never written in place, since readers may have it mapped. Nothing waits for
    the disk, so a power failure may damage it.
    """
    target = Path(os.path.realpath(path))
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and not disposable and not _can_replace(target, old):
        yield path
        return
    draft = (scratch or target.parent) / f".draft-{os.urandom(6).hex()}{path.suffix}"
    draft.touch(0o600 if old else 0o666, exist_ok=False)
    try:
        yield draft
        if not disposable:
            sync(draft)
        if old:
            with suppress(OSError):  # Only root may give a file to another user.
                os.chown(draft, old.st_uid, old.st_gid)
            with suppress(OSError):  # Some file systems, such as FAT, have no permissions.
                draft.chmod(stat.S_IMODE(old.st_mode))
        (os.replace if disposable else _move)(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    if not disposable:
        with suppress(OSError):  # The file is in place, and not every file system can sync a folder.
            sync(target.parent)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _can_replace(target: Path, old: os.stat_result) -> bool:
    # A rename would get round a read-only file's protection. Writing to it in place fails, as it should.
    writable = os.access(target, os.W_OK) and os.access(target.parent, os.W_OK)
    return stat.S_ISREG(old.st_mode) and writable


def _move(draft: Path, target: Path) -> None:
    try:
        draft.replace(target)
    except OSError as error:
        # A mount point cannot be renamed over, nor can another user's file in a shared folder such as /tmp.
        if error.errno not in (errno.EBUSY, errno.EPERM):
            raise
        target.write_bytes(draft.read_bytes())
