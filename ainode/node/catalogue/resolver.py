"""Resolves a model's id to its checked files. Requests that ask at the same time share one fetch."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from ainode.backend import ModelStatus
from ainode.config import Settings
from ainode.errors import AinodeError, InvalidModel, InvalidSetting, Unavailable, UnknownModel
from ainode.models import architectures
from ainode.models.checkpoint import file_identity
from ainode.models.recipe import wrapped
from ainode.models.task import ModelInfo, make_question
from ainode.node.catalogue.catalogue import Catalogue, Entry
from ainode.node.catalogue.holds import Hold
from ainode.node.requests.job import ServedModel
from ainode.node.threads import in_thread

Fetch = asyncio.Future[ServedModel]


class Resolver:
    def __init__(self, catalogue: Catalogue, settings: Settings, retire: Callable[[str, Fetch], object]) -> None:
        """`retire` is called for a resolved model that has since been dropped or replaced on disk. See `release`."""
        self._catalogue, self._settings, self._retire = catalogue, settings, retire
        self._fetches: dict[str, tuple[Entry, Fetch]] = {}
        self._retiring: set[Fetch] = set()
        self._dropping: set[str] = set()
        self._check_default_options()

    def entry(self, model_id: str) -> Entry:
        self._check_not_dropping(model_id)
        entry = None
        try:
            entry = self._catalogue.get(model_id)
            return entry
        finally:
            known, _ = self._fetches.get(model_id, (entry, None))
            if known is not entry and known != entry:
                _, fetch = self._fetches.pop(model_id)
                self._retiring.add(fetch)
                self._retire(model_id, fetch)

    def describe(self, entry: Entry) -> ModelInfo:
        """What the model can do, from its configuration alone. Nothing is downloaded."""
        return entry.architecture.describe(entry.config)

    def resolved(self, entry: Entry) -> ServedModel | None:
        known, fetch = self._fetches.get(entry.id, (None, None))
        same = known is entry or known == entry
        return fetch.result() if same and fetch and fetch.done() and not fetch.exception() else None

    def keys_in_use(self, apart_from: Fetch) -> set[str]:
        """Of the models that new requests get, and of the older versions that running requests may still have."""
        fetches = {*self._retiring, *(fetch for _, fetch in self._fetches.values())} - {apart_from}
        return {each.result().key for each in fetches if each.done() and not each.exception()}

    def release(self, fetch: Fetch) -> None:
        """Nothing runs on a retired model any more, so its files may go."""
        self._retiring.discard(fetch)
        if fetch.done() and not fetch.exception() and (hold := fetch.result().hold):
            hold.release()

    async def resolve(self, entry: Entry) -> ServedModel:
        # The fetch may be for a newer entry with this id. That is fine: its files are at least as new as the caller's.
        _, fetch = self._fetches.get(entry.id, (None, None))
        if fetch is None or (fetch.done() and fetch.exception()):
            fetch = in_thread(self._fetch, entry)
            # Retrieve the error, or asyncio would log it if every caller has stopped waiting.
            fetch.add_done_callback(lambda done: done.exception())
            self._fetches[entry.id] = entry, fetch
        timeout_s = self._settings.load_timeout_s
        if not (await asyncio.wait([fetch], timeout=timeout_s))[0]:
            raise Unavailable(f"The files of model [{entry.id}] did not arrive within {timeout_s:g} s.", "model")
        if isinstance(error := fetch.exception(), AinodeError):
            raise type(error)(error.message, error.field)
        if error:
            # An OSError's full text has the host's paths.
            cause = f"{type(error).__name__}: {error.strerror if isinstance(error, OSError) else error}"
            raise InvalidModel(f"Model [{entry.id}] cannot be read: {cause}", "model")
        return fetch.result()

    def forget(self, model_id: str) -> None:
        """Make the next request check the model's files again, in case they have been repaired or replaced."""
        self._fetches.pop(model_id, None)

    @contextmanager
    def dropping(self, model_id: str) -> Iterator[None]:
        self._check_not_dropping(model_id)
        self._dropping.add(model_id)
        try:
            yield
        finally:
            self._dropping.discard(model_id)
            self.forget(model_id)

    def statuses(self) -> list[ModelStatus]:
        """Every model, on no device. This reads the disk, so call it in a thread."""
        found = self._catalogue.statuses()
        return [replace(each, state="dropping") if each.id in self._dropping else each for each in found]

    def suggest(self, able: Callable[[ModelInfo], bool]) -> str:
        """A sentence to add to an error, naming a model for which `able` holds. Empty if there is none."""
        entries = sorted(self._catalogue.entries(), key=lambda entry: entry.architecture.name != "chronos2")
        found = next((entry.id for entry in entries if able(self.describe(entry))), None)
        return f" The model {found} can do that." if found else ""

    def _fetch(self, entry: Entry) -> ServedModel:
        checkpoint, hold = self._catalogue.fetch(entry.id), None
        if checkpoint.folder and checkpoint.once_replaced:
            with suppress(OSError):  # The folder has just gone, or its file system has no locks.
                hold = Hold(checkpoint.folder)
            if file_identity(checkpoint.weights) != checkpoint.identity:
                return self._fetch(entry)  # It was replaced before it could be held.
        architecture = architectures()[checkpoint.architecture]
        info = architecture.describe(checkpoint.config)
        return ServedModel(entry.id, checkpoint, info, architecture.statistical, hold)

    def _check_not_dropping(self, model_id: str) -> None:
        if model_id in self._dropping:
            raise UnknownModel(f"Model [{model_id}] is being dropped.", "model")

    def _check_default_options(self) -> None:
        for model_id, options in self._settings.model_options.items():
            try:
                with suppress(UnknownModel):  # It may be registered later.
                    make_question(wrapped(self.describe(self._catalogue.get(model_id)), options), 1, options=options)
            except AinodeError as error:
                raise InvalidSetting(f"ain_model_options, for {model_id}: {error}", "model_options") from None
