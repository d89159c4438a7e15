"""What to tell a user who has named a model or a device that is not there.

Such a message ends with a sentence on how to list them. The node writes Python's, and each other front end puts its
own in that place. The sentence is found by its opening words, since a remote node sends only an error's text.
"""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Literal

from ainode.errors import AinodeError, UnknownDevice, UnknownModel, quoted

FrontEnd = Literal["python", "cli", "http", "duckdb", "iotdb"]

_OPENING = " You can use "
_LISTINGS: dict[tuple[type[AinodeError], FrontEnd], str] = {
    (UnknownModel, "python"): "Forecaster.models() to list the models.",
    (UnknownModel, "cli"): "`ainode models list`, with the same --home or --url, to list the models.",
    (UnknownModel, "http"): "GET /v1/models to list the models.",
    (UnknownModel, "duckdb"): "`FROM forecast_models()` to list the models.",
    # Apache's integration tests compare these two word for word.
    (UnknownModel, "iotdb"): "'SHOW MODELS' to retrieve the available models.",
    (UnknownDevice, "iotdb"): "'SHOW AI_DEVICES' to retrieve the available devices.",
}


def unknown_model(problem: str) -> UnknownModel:
    return UnknownModel(problem + _OPENING + _LISTINGS[UnknownModel, "python"], "model")


def unknown_device(device: str, known: Iterable[str]) -> UnknownDevice:
    shown = device if device.isalnum() and len(device) < 20 else quoted(device)
    listing = f"these devices: {', '.join(known) or 'none has been found'}."
    return UnknownDevice(f"AIDevice ID [{shown}] is not available.{_OPENING}{listing}", "devices")


def nearest(model_id: str, known: Iterable[str]) -> str:
    """A question to add to a message, which names the id that is most like this one. Empty if none is like it."""
    by_lower_case = {each.lower(): each for each in known}
    matches = get_close_matches(model_id[:64].lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[matches[0]]}?" if matches else ""


def message_for(front_end: FrontEnd, error: AinodeError) -> str:
    problem, opening, _ = error.message.rpartition(_OPENING)
    listing = _LISTINGS.get((type(error), front_end))
    return problem + opening + listing if opening and listing else error.message
