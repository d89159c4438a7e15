"""Model folders on disk, laid out as Apache's AINode lays them out: `<root>/<category>/<id>/`.

A folder is added or removed by a single rename. So readers need no lock, and a crash never leaves half a model.

A replacement takes two renames: the old folder goes to `.replaced/`, and the new one comes from `.incoming/`, where it
lies complete. Whoever finds the place empty between the two makes the second rename, be it a reader or a later writer.
The old folder stays for as long as a node has a `Hold` on it.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from ainode.atomic import atomic_write, sync
from ainode.errors import (
    InvalidInput,
    InvalidModel,
    InvalidSetting,
    ModelExists,
    ModelInUse,
    Unavailable,
    UnknownModel,
    quoted,
)
from ainode.models import open_checkpoint, read_config
from ainode.models.base import ADAPTER_FILES, FILES, Config
from ainode.models.checkpoint import file_identity
from ainode.models.peft import BASE_KEY
from ainode.node.catalogue.holds import remove_if_unused
from ainode.node.stored import format_of

FORMAT = 1
REVISION_FILE = "revision.txt"
"""Beside a model from the hub: the commit that it was copied from."""
LOCK_TIMEOUT_S = 600
_MAX_NAMED_ADAPTERS = 50

Category = Literal["builtin", "user_defined"]
Stamp = tuple[tuple[int, ...] | None, ...]

is_model_id = re.compile(r"[A-Za-z0-9-][A-Za-z0-9_-]{1,63}").fullmatch
_is_commit = re.compile(r"[0-9a-f]{40}").fullmatch


def check_model_id(model_id: str) -> None:
    if not is_model_id(model_id):
        rule = "A model id is 2 to 64 letters, digits, '-' and '_', and does not start with '_'"
        raise InvalidInput(f"{rule}: {quoted(model_id)} is not one.", "model")


class Store:
    """Several threads and processes may use one root at once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._marker, self._incoming, self._replaced = root / "store.json", root / ".incoming", root / ".replaced"
        self._registered = f"{root}/user_defined/"
        self._check_format()

    def folder(self, category: Category, model_id: str) -> Path:
        check_model_id(model_id)
        return self.root / category / model_id

    def ids(self, category: Category) -> list[str]:
        self._finish_replacements()
        return sorted(each.name for each in (self.root / category).glob("*/") if is_model_id(each.name))

    def stamp(self, category: Category, model_id: str, replaceable: bool = True) -> Stamp | None:
        """A value that changes whenever the model's files do, or None if it has no folder."""
        # This runs for every request, and pathlib would take longer than the system calls themselves.
        folder = f"{self.root}/{category}/{model_id}"
        if not is_model_id(model_id) or not (replaceable or os.access(folder, os.F_OK)):
            return None
        stamp = _stamp(folder)
        # During a replacement the folder is missing for a moment, so finish that replacement and look again. This is
        # tried twice, because yet another replacement may have begun by the time of the second look.
        for _ in range(2 * replaceable):
            if not (stamp and all(stamp)):
                self._finish_replacements()
                stamp = _stamp(folder)
        return stamp

    def is_unchanged(self, model_id: str, stamp: Stamp) -> bool:
        """Whether a registered model's files still have this stamp. False while its folder is being replaced."""
        return _stamp(self._registered + model_id) == stamp

    def base_of(self, model_id: str) -> str | None:
        """For a registered adapter, the id of its base. None for any other model."""
        folder = self.folder("user_defined", model_id)
        if os.path.exists(folder / FILES[0]) or not os.path.exists(folder / ADAPTER_FILES[0]):
            return None
        return str(read_config(folder / ADAPTER_FILES[0]).get(BASE_KEY))

    def check_unneeded(self, model_id: str, action: str) -> None:
        """Raise if it is the base of any adapter. `action` is what would be done to it."""
        adapters = []
        for each in self.ids("user_defined"):
            with suppress(InvalidModel):
                adapters += [each] * (each != model_id and self.base_of(each) == model_id)
        if adapters:
            more = f" and {len(adapters) - _MAX_NAMED_ADAPTERS} more" if adapters[_MAX_NAMED_ADAPTERS:] else ""
            needed = f"it is the base of these adapters: {', '.join(adapters[:_MAX_NAMED_ADAPTERS])}{more}"
            raise ModelInUse(f"Model {model_id} cannot be {action}, because {needed}. Drop them first.", "model")

    def once_replaced(self, model_id: str, identity: tuple[int, ...] | None) -> Path:
        """Where the registered model whose weights have this `file_identity` goes if it is replaced."""
        return self._replaced / ".".join([model_id, *map(str, identity or ())])

    def clear_replaced(self) -> None:
        """Delete the replaced models that no node holds any more. Every change to the store does that too."""
        if any(self._replaced.glob("*")):
            with self._changing("delete a replaced model"):
                pass

    def revision(self, category: Category, model_id: str) -> str | None:
        with suppress(OSError, ValueError):
            recorded = (self.folder(category, model_id) / REVISION_FILE).read_text("ascii").strip()
            return recorded if _is_commit(recorded) else None
        return None

    def record_revision(self, category: Category, model_id: str, revision: str) -> None:
        file = self.folder(category, model_id) / REVISION_FILE
        with self._changing(f"store the revision of {model_id}") as scratch, atomic_write(file, scratch) as draft:
            draft.write_text(f"{revision}\n")

    def put(
        self,
        category: Category,
        model_id: str,
        source: Path | bytes,
        replace: bool = False,
        revision: str | None = None,
        adapter: Config | None = None,
        check: Callable[[Path], object] = open_checkpoint,
    ) -> None:
        """`source` is a folder, or an adapter's weights. `adapter` is the configuration to store, if the source is one.

        `check` gets the copy, under the lock.
        """
        folder = self.folder(category, model_id)
        with self._changing(f"store the model {model_id}") as scratch:
            if folder.exists() and not replace:
                raise ModelExists(f"Model {model_id} already exists")
            if folder.exists() and category == "user_defined":
                self.check_unneeded(model_id, "replaced")
            copy = scratch / model_id
            copy.mkdir()
            for name in FILES if adapter is None else ADAPTER_FILES[1:]:
                if isinstance(source, bytes):
                    (copy / name).write_bytes(source)
                else:
                    shutil.copyfile(source / name, copy / name)
                sync(copy / name)
            if adapter is not None:
                (copy / ADAPTER_FILES[0]).write_text(json.dumps(adapter, indent=2) + "\n")
                sync(copy / ADAPTER_FILES[0])
            if revision:
                (copy / REVISION_FILE).write_text(f"{revision}\n")
                sync(copy / REVISION_FILE)
            sync(copy)
            check(copy)  # The source may have changed since the caller checked it.
            self._record_format(scratch)
            folder.parent.mkdir(exist_ok=True)
            if category == "user_defined" and all(self.stamp(category, model_id) or [None]):
                self._swap(copy, folder)
            else:
                if folder.exists():
                    folder.rename(scratch / ".old")
                copy.rename(folder)
            sync(folder.parent)
            sync(self.root)

    def drop(self, category: Category, model_id: str) -> None:
        folder = self.folder(category, model_id)
        with self._changing(f"drop the model {model_id}") as scratch:
            if not folder.exists():
                raise UnknownModel(f"Model {model_id} does not exist")
            self.check_unneeded(model_id, "dropped")
            folder.rename(scratch / model_id)
            sync(folder.parent)

    def _swap(self, new: Path, folder: Path) -> None:
        weights = folder / (FILES if (folder / FILES[0]).exists() else ADAPTER_FILES)[1]
        for each in self._incoming, self._replaced:
            each.mkdir(exist_ok=True)
        incoming = new.rename(self._incoming / folder.name)
        sync(self._incoming)
        sync(self.root)
        folder.rename(self.once_replaced(folder.name, file_identity(weights)))
        # A reader that found the model missing may have moved the new folder in already: see `stamp`.
        with suppress(FileNotFoundError):
            incoming.rename(folder)

    def _finish_replacements(self) -> None:
        """Move waiting models into place, where a replacement has got as far as moving the old one aside.

        A folder cannot be renamed onto one that has files, so this never displaces a model.
        """
        for each in self._incoming.glob("*"):
            with suppress(OSError):
                each.rename(self.root / "user_defined" / each.name)

    def _tidy(self, scratch: Path) -> None:
        self._finish_replacements()
        for each in self._incoming.glob("*"):
            if os.path.exists(self.root / "user_defined" / each.name):
                each.rename(scratch / f".unused-{os.urandom(6).hex()}")
        _empty(scratch)
        for each in self._replaced.glob("*"):
            remove_if_unused(each)

    @contextmanager
    def _changing(self, action: str) -> Iterator[Path]:
        """Hold the write lock, and give an empty scratch folder from which a rename can reach the store."""
        from filelock import FileLock, Timeout

        # The scratch folder is emptied but never deleted, so that dropping a model works on a full disk.
        scratch = self.root / ".scratch"
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / ".lock", timeout=LOCK_TIMEOUT_S):
                self._check_format()
                self._tidy(scratch)  # A writer that was killed may have left files here.
                try:
                    yield scratch
                finally:
                    self._tidy(scratch)
        except Timeout:
            raise Unavailable(f"Cannot {action}: another process keeps {self.root} locked.") from None
        except OSError as error:
            raise Unavailable(f"Cannot {action} in {self.root}: {error.strerror or error}.") from None

    def _check_format(self) -> None:
        try:
            found = format_of(self._marker.read_bytes())
        except FileNotFoundError:
            return  # A new store, or one that Apache's AINode wrote: format 1 is its layout.
        except (OSError, ValueError) as error:
            raise InvalidSetting(f"Cannot read the model store's format from {self._marker}: {error}") from None
        if found > FORMAT:
            raise InvalidSetting(
                f"The model store {self.root} has format {found}, and this version of ainode reads format {FORMAT}. "
                "Upgrade ainode, or point ain_models_dir at another folder."
            )

    def _record_format(self, scratch: Path) -> None:
        if not self._marker.exists():
            with atomic_write(self._marker, scratch) as draft:
                draft.write_text(json.dumps({"format": FORMAT}) + "\n")


def _stamp(folder: str) -> Stamp | None:
    if config := _identity(f"{folder}/{FILES[0]}"):
        return config, _identity(f"{folder}/{FILES[1]}")
    return tuple(_identity(f"{folder}/{name}") for name in ADAPTER_FILES) if os.path.isdir(folder) else None


def _identity(file: str) -> tuple[int, ...] | None:
    try:
        stat = os.stat(file)
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _empty(folder: Path) -> None:
    for each in folder.iterdir():
        if each.is_dir() and not each.is_symlink():
            shutil.rmtree(each)
        else:
            each.unlink()
