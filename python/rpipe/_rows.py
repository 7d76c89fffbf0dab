"""Python's values as JSON, and rows as a file that a run can read again when it resumes."""

import datetime
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ._errors import SetupError


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


_ENCODER = json.JSONEncoder(default=_plain)


def to_json(value: object, what: str) -> str:
    """`what` names the value in an error."""
    try:
        return _ENCODER.encode(value)
    except (TypeError, ValueError) as cause:
        cure = "leave that field out, or turn it into text, numbers, lists or dicts"
        raise SetupError(f"cannot use {what}: {cause}", cure) from cause


def _without_nan(text: str) -> str:
    """JSON has only null for what tables mark as missing by NaN."""
    if "NaN" in text or "Infinity" in text:
        return json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text


def write_rows(rows: Iterable[Mapping[str, Any]], folder: Path, role: str) -> Path:
    """The file is named by its contents, so that it replaces no other run's."""
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(dir=folder) as aside:
        draft = Path(aside, "rows")
        with draft.open("wb") as file:
            for number, row in enumerate(rows, 1):
                if not isinstance(row, Mapping):
                    raise SetupError(
                        f"row {number} of {role} is of type {type(row).__name__}, and not a dict",
                        'pass one split of a data set, or a table\'s to_dict("records")',
                    )
                line = _without_nan(to_json(row, f"row {number} of {role}")).encode() + b"\n"
                digest.update(line)
                file.write(line)
        return draft.replace(folder / f"{role}-{digest.hexdigest()[:16]}.jsonl")
