"""Finds the files in a request's body, and refuses those that would unpack to more than the node's limits."""

from __future__ import annotations

import gzip
import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from python_multipart import create_form_parser
from python_multipart.exceptions import FormParserError

from ainode.config import MIB, Settings
from ainode.errors import InvalidInput, LimitExceeded, quoted
from ainode.http.files.messages import BODY_FILE, FileJob
from ainode.tables.files.reading import file_kind


def find_files(job: FileJob) -> dict[str, Path]:
    """The table as `file`, and for a forecast perhaps the covariates' `future`."""
    is_form = job.content_type.lower().startswith("multipart/form-data")
    files = _split_form(job) if is_form else {"file": job.folder / BODY_FILE}
    for part, path in files.items():
        # A damaged file is left to the reader, which says what is wrong with it.
        with suppress(OSError, EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowException):
            _check_unpacked_size(path, part, job.settings)
    return files


def check_points(num_points: int, settings: Settings, part: str = "file") -> None:
    if num_points > settings.max_points:
        problem = f"The file holds {num_points:,} values, and the limit is {settings.max_points:,} (ain_max_points)."
        raise LimitExceeded(problem, part)


def _split_form(job: FileJob) -> dict[str, Path]:
    expected = ("file", "future") if job.query.command in ("read", "forecast") else ("file",)
    files: dict[str, Path] = {}

    def refuse(part: Any) -> None:
        name = (part.field_name or b"").decode(errors="replace")
        allowed = f"A form may have one file called {' and one called '.join(map(repr, expected))}"
        raise InvalidInput(f"The part {quoted(name)} is not expected. {allowed}. Options go in the address.", "file")

    def keep(part: Any) -> None:
        name = (part.field_name or b"").decode(errors="replace")
        if name not in expected or name in files:
            refuse(part)
        files[name] = job.folder / name
        part.file_object.seek(0)
        with files[name].open("wb") as copy:
            shutil.copyfileobj(part.file_object, copy)

    try:
        headers = {"Content-Type": job.content_type.encode("latin-1")}
        parser = create_form_parser(headers, refuse, keep, config={"UPLOAD_DIR": str(job.folder)})
        with (job.folder / BODY_FILE).open("rb") as body:
            while piece := body.read(MIB):
                parser.write(piece)
        parser.finalize()
    except FormParserError:
        raise InvalidInput("The body is not a valid form, although its Content-Type says so.", "file") from None
    if "file" not in files:
        raise InvalidInput("The form has no part called 'file'.", "file")
    return files


def _check_unpacked_size(path: Path, part: str, settings: Settings) -> None:
    """Goes by the sizes that the file declares. One that understates them is stopped by the worker's memory limit."""
    limit, size, kind = settings.max_message_mib * MIB, 0, file_kind(path)
    if kind == "parquet":
        metadata = pq.read_metadata(path)
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        num_values = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))
        check_points(num_values, settings, part)
        size = sum(group.total_byte_size for group in groups)
    elif kind == "xlsx":
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    else:
        with gzip.open(path) as unpacked:  # Plain text fails at once, with an OSError.
            while size <= limit and (piece := unpacked.read(MIB)):
                size += len(piece)
    if size > limit:
        raise LimitExceeded(
            f"The file unpacks to more than {settings.max_message_mib} MiB (ain_max_message_mib).", part
        )
