"""The models that a node can serve: the architectures' built-in ones, and those that users have registered."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from ainode.backend import ModelStatus
from ainode.config import Settings
from ainode.engine.disk_cache.folder import CacheFolder
from ainode.errors import BuiltinModel, InvalidInput, InvalidModel, ModelExists, UnknownModel, quoted
from ainode.hints import nearest, unknown_model
from ainode.models import (
    Architecture,
    Checkpoint,
    architectures,
    check_adapter,
    open_adapter,
    open_checkpoint,
    read_config,
)
from ainode.models.base import ADAPTER_FILES, Config
from ainode.models.peft import BASE_KEY, check_plain_lora
from ainode.node.catalogue import hub, sources
from ainode.node.catalogue.bases import named_base, provide_base
from ainode.node.catalogue.revisions import HubModel, is_valid
from ainode.node.catalogue.store import Category, Stamp, Store, check_model_id, is_model_id

log = logging.getLogger(__name__)

T = TypeVar("T")

NOT_SERVED = ("moment",)
"""Models that Apache's AINode has and this one lacks. IoTDB's users may ask for them, and get their own error."""


@dataclass(frozen=True)
class Entry:
    """A model in the catalogue. If its id is dropped and registered again, the new entry does not equal the old."""

    id: str
    model_type: str
    category: Category
    architecture: Architecture
    config: Config = field(compare=False)
    """For a built-in model, a copy of the published configuration, so that it can be described before a download."""
    published: HubModel | None = None
    """Where a built-in model's weights are published."""
    stamp: Stamp | None = field(default=None, repr=False)
    base: Entry | None = None
    """For a LoRA adapter, the model that it changes. The adapter has that model's type, architecture and config."""


class Catalogue:
    """Thread-safe. Registered models are looked up on disk each time, since other processes may change them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._store = Store(settings.models_dir)
        self._builtins: dict[str, Entry] = {}
        self._reasons = dict.fromkeys(NOT_SERVED, "It is built into Apache's AINode, but not into this one.")
        for architecture in architectures().values():
            for each in architecture.builtins:
                if reason := architecture.unavailable():
                    self._reasons[each.id] = reason
                else:
                    published = HubModel(each.hub_id, each.revision, each.sha256) if each.hub_id else None
                    entry = Entry(each.id, each.model_type, "builtin", architecture, each.config, published)
                    self._builtins.setdefault(each.id, entry)
        self._downloading = {model_id: threading.Lock() for model_id in self._builtins}
        self._inspected: dict[str, tuple[Stamp | None, Entry | str]] = {}
        """By id, the stamp of the files that were last checked, and their entry or what is wrong with them."""

    def entries(self) -> list[Entry]:
        """Every model that can be served: the built-in ones, then the registered ones."""
        found = []
        for model_id in self._ids():
            with suppress(InvalidModel, UnknownModel):
                found.append(self.get(model_id))
        return found

    def statuses(self) -> list[ModelStatus]:
        """`entries` as users see them, on no device. This reads the disk and the hub's cache."""
        return [self._status(entry) for entry in self.entries()]

    def get(self, model_id: str) -> Entry:
        # A registered model comes first, so that it keeps its id if an upgrade or a plug-in adds one with that id.
        if entry := self._registered(model_id) or self._builtins.get(model_id):
            return entry
        if model_id in self._reasons:
            raise unknown_model(f"Model [{model_id}] is not served. {self._reasons[model_id]}")
        raise unknown_model(f"Model [{_shown(model_id)}] is not registered yet.{nearest(model_id, self._ids())}")

    def has(self, model_id: str) -> bool:
        return model_id in self._builtins or self._store.stamp("user_defined", model_id) is not None

    def state(self, model_id: str) -> str:
        return self._status(self.get(model_id)).state

    def fetch(self, model_id: str) -> Checkpoint:
        """The model's checked files. Built-in weights come from the home, else the hub's cache, else the hub."""
        entry = self.get(model_id)
        if entry.category == "user_defined":
            return self._read_registered(model_id, partial(self._open_registered, model_id))[1]
        if entry.published is None:
            return Checkpoint(entry.architecture.name, entry.config, None, model_id)
        with self._downloading[model_id]:
            folder = self._pulled(model_id) or entry.published.for_serving()
        try:
            checkpoint = open_checkpoint(folder)
        except InvalidModel as error:
            problem = _without_folder(error, folder)
            raise InvalidModel(f"{problem} (`ainode models pull {model_id}` fetches a fresh copy.)") from None
        self._builtins[model_id] = replace(entry, config=checkpoint.config)
        return checkpoint

    def pull(self, model_id: str) -> Path | None:
        """Put a valid copy of the model in the store, and return its folder. None for a model without weights."""
        published = self.get(model_id).published
        if published is None:
            return self.fetch(model_id).folder
        with self._downloading[model_id]:
            stored = self._pulled(model_id)
            if not (stored and is_valid(stored) and self._keep_if_pinned(model_id, stored, published)):
                folder = published.checked()
                self._store.put("builtin", model_id, folder, replace=True, revision=published.commit_of(folder))
        return self._store.folder("builtin", model_id)

    def add(self, model_id: str, source: str | Path, replace: bool = False, base: str | None = None) -> Entry:
        """Check and copy a model from a folder, a file: URI, hf://owner/name or hf://owner/name@revision.

        With `replace`, it takes the place of a registered model with that id. For a LoRA adapter, `base` is the id or
        source of its base model, in place of the one that it names.
        """
        self.check_addable(model_id, replace)
        folder, revision = sources.locate(str(source), self._settings)
        if sources.is_adapter(folder):
            config = read_config(folder / ADAPTER_FILES[0])
            check_plain_lora(config)
            base = provide_base(self, self._settings, base or named_base(config), folder)
            check = partial(self._check_adapter, model_id, base)
            check(folder)
            stored = {**config, BASE_KEY: base, "revision": None}
            self._store.put("user_defined", model_id, folder, replace, revision, stored, check)
        elif base:
            raise InvalidInput("The source is a whole model. Only a LoRA adapter has a base.", "base")
        else:
            open_checkpoint(folder)
            self._store.put("user_defined", model_id, folder, replace, revision)
        return self.get(model_id)

    def add_trained(self, model_id: str, base: Entry, config: Config, weights: bytes, replace: bool = False) -> None:
        """Store an adapter that this node has trained on `base`. The rules for sources do not apply to it."""

        def check(copy: Path) -> None:
            if self._check_adapter(model_id, base.id, copy) != base:
                raise InvalidModel(
                    f"Model [{base.id}] has been replaced since it was tuned. Nothing was saved.", "model"
                )

        self.check_addable(model_id, replace)
        self._store.put("user_defined", model_id, weights, replace, None, config, check)

    def check_addable(self, model_id: str, replace: bool = False) -> None:
        check_model_id(model_id)
        if replace and model_id in self._builtins:
            raise BuiltinModel(f"Cannot replace built-in model: {model_id}", "model")
        if self.has(model_id):
            if not replace:
                raise ModelExists(f"Model {model_id} already exists", "model")
            self._store.check_unneeded(model_id, "replaced")

    def clear_replaced(self) -> None:
        self._store.clear_replaced()

    def check_removable(self, model_id: str) -> None:
        """Raise unless the id is that of a registered model that no adapter needs. It may be damaged."""
        if self._store.stamp("user_defined", model_id):
            self._store.check_unneeded(model_id, "dropped")
            return
        if model_id in self._builtins or model_id in self._reasons:
            raise BuiltinModel(f"Cannot delete built-in model: {model_id}", "model")
        hint = nearest(model_id, self._store.ids("user_defined"))
        raise UnknownModel(f"Model {_shown(model_id)} does not exist{hint and '.'}{hint}", "model")

    def remove(self, model_id: str) -> None:
        self.check_removable(model_id)
        self._store.drop("user_defined", model_id)
        CacheFolder.of(self._settings).forget(self._store.folder("user_defined", model_id))
        self._inspected.pop(model_id, None)

    def _ids(self) -> list[str]:
        return list(dict.fromkeys([*self._builtins, *self._store.ids("user_defined")]))

    def _status(self, entry: Entry) -> ModelStatus:
        published, status = entry.published, ModelStatus(entry.id, entry.model_type, entry.category, "active", ())
        has_weights = published is not None or entry.category == "user_defined"
        status = replace(status, architecture=entry.architecture.title(entry.config), downloaded=has_weights or None)
        status = replace(status, base=entry.base.id if entry.base else None)
        if published is None or self._pulled(entry.id):
            return replace(status, revision=self._store.revision(entry.category, entry.id))
        if folder := published.cached() or hub.cached(published.hub_id):
            return replace(status, revision=published.commit_of(folder))
        downloading = self._downloading[entry.id].locked()
        status = replace(status, downloaded=False, revision=published.revision)
        return replace(status, state="activating" if downloading else "inactive")

    def _keep_if_pinned(self, model_id: str, stored: Path, published: HubModel) -> bool:
        """Whether a stored copy is the pinned revision, if there is one. A copy with no record of that gets one."""
        if published.revision is None or self._store.revision("builtin", model_id) == published.revision:
            return True
        if hub.sha256(stored / "model.safetensors") != published.sha256:
            return False
        self._store.record_revision("builtin", model_id, published.revision)
        return True

    def _pulled(self, model_id: str) -> Path | None:
        stamp = self._store.stamp("builtin", model_id)
        return self._store.folder("builtin", model_id) if stamp and all(stamp) else None

    def _registered(self, model_id: str) -> Entry | None:
        known_stamp, known = self._inspected.get(model_id, (None, ""))
        if known_stamp and type(known) is Entry and not known.base and self._store.is_unchanged(model_id, known_stamp):
            return known
        stamp = self._store.stamp("user_defined", model_id, replaceable=model_id not in self._builtins)
        if stamp is None:
            return None
        base = known.base if isinstance(known, Entry) else None
        if known_stamp != stamp or (base and (self._registered(base.id) or self._builtins.get(base.id)) != base):
            try:
                stamp, entry = self._read_registered(model_id, partial(self._inspect, model_id))
            except InvalidModel as error:
                if error.message != known:
                    log.warning("%s", error)
                # An adapter is looked at again each time, since what is wrong may be its base.
                is_adapter = sources.is_adapter(self._store.folder("user_defined", model_id))
                self._inspected[model_id] = None if is_adapter else stamp, error.message
                raise
            known = replace(entry, stamp=stamp)
            self._inspected[model_id] = stamp, known
        if isinstance(known, str):
            raise InvalidModel(known, "model")
        return known

    def _read_registered(self, model_id: str, read: Callable[[Path], T]) -> tuple[Stamp, T]:
        """What `read` makes of the folder, and the files' stamp. Another process may change them at any moment."""
        folder, stamp = self._store.folder("user_defined", model_id), self._store.stamp("user_defined", model_id)
        while stamp:
            outcome: T | InvalidModel
            try:
                outcome = read(folder)
            except InvalidModel as error:
                problem = f"Model [{model_id}] is registered, but cannot be served: {_without_folder(error, folder)}"
                outcome = InvalidModel(problem, "model")
            before, stamp = stamp, self._store.stamp("user_defined", model_id)
            if stamp == before:
                if isinstance(outcome, InvalidModel):
                    raise outcome
                return before, outcome
        raise unknown_model(f"Model [{model_id}] has just been removed or replaced.")

    def _open_registered(self, model_id: str, folder: Path) -> Checkpoint:
        if base := self._store.base_of(model_id):
            self._check_adapter(model_id, base, folder)
            checkpoint = open_adapter(folder, replace(self.fetch(base), model_id=base))
        else:
            checkpoint = open_checkpoint(folder)
        return replace(checkpoint, once_replaced=self._store.once_replaced(model_id, checkpoint.identity))

    def _inspect(self, model_id: str, folder: Path) -> Entry:
        if base_id := self._store.base_of(model_id):
            base = self._check_adapter(model_id, base_id, folder)
            return Entry(model_id, base.model_type, "user_defined", base.architecture, base.config, base=base)
        checkpoint = open_checkpoint(folder)
        named = checkpoint.config.get("model_type")
        model_type = named if isinstance(named, str) and is_model_id(named) else checkpoint.architecture
        return Entry(model_id, model_type, "user_defined", architectures()[checkpoint.architecture], checkpoint.config)

    def _check_adapter(self, model_id: str, base_id: str, folder: Path) -> Entry:
        """Returns the base that the adapter in the folder fits. The base's weights need not be on this host."""
        if not self.has(base_id):
            raise InvalidModel(f"Its base model, {_shown(base_id)}, is not registered.", "base")
        if base_id == model_id or self._store.base_of(base_id):
            raise InvalidModel(f"An adapter's base must be another, whole model, and {base_id} is not.", "base")
        base = self.get(base_id)
        check_adapter(folder, base.architecture, base.config)
        return base


def _shown(model_id: str) -> str:
    return model_id if is_model_id(model_id) else quoted(model_id)


def _without_folder(error: InvalidModel, folder: Path) -> str:
    """Any client may see the message, and has no need to know how the host's disk is laid out."""
    return error.message.replace(f"{folder}/", "")
