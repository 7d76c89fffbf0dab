"""Using a run's result, or any model."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native
from ._errors import SetupError
from ._progress import Progress
from ._types import (
    Answer,
    EvaluateOptions,
    ExportOptions,
    GenerateOptions,
    MergeOptions,
    Settings,
    StrPath,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

Prompt: TypeAlias = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""A user's turn, a row in any shape of training data, or a list of messages."""


def generate(
    model: StrPath, prompts: Iterable[Prompt], **options: Unpack[GenerateOptions]
) -> list[Answer]:
    """Answers the prompts in batches. The options are the flags of `rpipe generate`."""
    if isinstance(prompts, str | Mapping):
        raise SetupError("prompts is one prompt, and not a list of them", "put it in a list")
    with Progress(True) as observer:
        return _native.generate(model, list(prompts), options, observer)


def evaluate(
    path: StrPath,
    *,
    generate: bool = False,
    set: Settings | None = None,
    **options: Unpack[EvaluateOptions],
) -> dict[str, Any]:
    """What `rpipe eval --json` prints, for a run or for a recipe's file."""
    with Progress(True) as observer:
        return _native.evaluate(path, set or {}, generate, options, observer)


def merge(run: StrPath, out: StrPath, **options: Unpack[MergeOptions]) -> Path:
    """Saves an adapter and its base as the Hugging Face folder `out`, which is returned."""
    with Progress(True) as observer:
        _native.merge(run, out, options, observer)
    return Path(out)


def export(model: StrPath, out: StrPath, **options: Unpack[ExportOptions]) -> Path:
    """Saves the GGUF file `out`, which is returned, and a Modelfile beside it."""
    with Progress(True) as observer:
        _native.export(model, out, options, observer)
    return Path(out)


@dataclass(frozen=True)
class Run:
    """A run's folder."""

    dir: StrPath

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`: one for each step, and one for each evaluation."""
        with Path(self.dir, "metrics.jsonl").open() as lines:
            return [json.loads(line) for line in lines if line.endswith("\n")]

    def generate(
        self, prompts: Iterable[Prompt], **options: Unpack[GenerateOptions]
    ) -> list[Answer]:
        """As `rpipe.generate`."""
        return generate(self.dir, prompts, **options)

    def evaluate(
        self,
        *,
        generate: bool = False,
        set: Settings | None = None,
        **options: Unpack[EvaluateOptions],
    ) -> dict[str, Any]:
        """As `rpipe.evaluate`."""
        return evaluate(self.dir, generate=generate, set=set, **options)

    def merge(self, out: StrPath, **options: Unpack[MergeOptions]) -> Path:
        """As `rpipe.merge`."""
        return merge(self.dir, out, **options)

    def export(self, out: StrPath, **options: Unpack[ExportOptions]) -> Path:
        """As `rpipe.export`."""
        return export(self.dir, out, **options)
