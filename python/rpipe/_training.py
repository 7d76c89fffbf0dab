"""Training by a recipe, and planning it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from . import _native
from ._errors import SetupError
from ._progress import Progress
from ._results import Run
from ._rewards import WeightedReward
from ._rows import write_rows
from ._types import OnEvent, Recipe, Settings, StrPath


def finetune(
    recipe: Recipe,
    *,
    train: Iterable[Mapping[str, Any]] | StrPath | None = None,
    eval: Iterable[Mapping[str, Any]] | StrPath | None = None,
    rewards: Sequence[Callable[..., Any]] = (),
    reward_weights: Sequence[float] | None = None,
    set: Settings | None = None,
    resume: bool = False,
    overwrite: bool = False,
    on_event: OnEvent | None = None,
    progress: bool = True,
) -> Run:
    """Trains as `rpipe finetune` does.

    `train` and `eval` take the place of the recipe's rows, and are kept in the run's `rows` folder.
    `rewards` have TRL's signature. After Ctrl-C, or an exception in a reward or in `on_event`, the
    run saves a checkpoint and the exception is raised; `resume=True` then goes on.
    """
    weights = [1.0] * len(rewards) if reward_weights is None else reward_weights
    if len(weights) != len(rewards):
        problem = f"there are {len(rewards)} rewards and {len(weights)} reward_weights"
        raise SetupError(problem, "give a weight for each")
    given = {role: rows for role, rows in [("train", train), ("eval", eval)] if rows is not None}
    # The recipe is checked before any row is read.
    settings = dict(set or {}) | {f"data.{role}": f"{role}.jsonl" for role in given}
    folder = _native.output_dir(recipe, settings)
    for role, rows in given.items():
        if not isinstance(rows, str | os.PathLike):
            rows = write_rows(rows, folder / "rows", role)
        settings[f"data.{role}"] = rows
    terms = [WeightedReward(*pair) for pair in zip(rewards, weights, strict=True)]
    with Progress(progress, on_event) as observer:
        result = _native.finetune(recipe, settings, resume, overwrite, terms, observer)
    return Run(result.parent if result else folder)


def plan(
    recipe: Recipe,
    *,
    machine: str | None = None,
    ram: str | None = None,
    set: Settings | None = None,
) -> dict[str, Any]:
    """What `rpipe plan --json` prints, for this machine or for one such as `"1x4090"`."""
    return _native.plan(recipe, set or {}, machine, ram)
