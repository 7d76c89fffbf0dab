from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, final

from typing_extensions import Self, Unpack

from ._rewards import WeightedReward
from ._types import Answer, Example, OnEvent, Recipe, SampleOptions, Settings, StrPath

__all__ = [
    "Job",
    "StepHandle",
    "Trainer",
    "evaluate",
    "execute",
    "export",
    "finetune",
    "generate",
    "merge",
    "output_dir",
    "plan",
]

@final
class Job:
    """A recipe made ready: the model found, the data tokenised, and the work planned."""

    def __new__(
        cls, recipe: Recipe, *, set: Settings | None = None, on_event: OnEvent | None = None
    ) -> Self: ...
    def steps(self) -> int: ...
    def batch(self, step: int) -> list[Example]:
        """The examples of a step, counted from 1."""
    def held_out(self) -> list[Example]: ...
    def learning_rate(self, step: int) -> float: ...

@final
class StepHandle:
    """A step that may still be running."""

    def loss(self) -> float:
        """Waits for its loss."""
    def report(self) -> dict[str, Any]:
        """Waits for all of it. `Trainer.step` must have committed it."""

@final
class Trainer:
    """A job's weights, workers and optimizer."""

    def __new__(cls, job: Job, *, on_event: OnEvent | None = None) -> Self: ...
    @staticmethod
    def resume(
        recipe: Recipe,
        folder: StrPath,
        *,
        set: Settings | None = None,
        on_event: OnEvent | None = None,
    ) -> tuple[Job, Trainer]:
        """From a checkpoint. Go on with step `steps_done() + 1`."""
    def forward_backward(self, examples: Sequence[Example], learning_rate: float) -> StepHandle:
        """Starts the passes over a whole step's examples."""
    def forward_backward_with(
        self,
        examples: Sequence[Example],
        learning_rate: float,
        loss: Callable[[int, list[list[float]]], tuple[float, Sequence[Sequence[float]]]],
        *,
        group_size: int = 1,
    ) -> StepHandle:
        """`loss` takes a group's number and its examples' log-probabilities of their loss tokens.

        It returns the group's part of the loss, and its derivative by each log-probability.
        """
    def step(self) -> None:
        """Commits the update of the step that has begun."""
    def steps_done(self) -> int: ...
    def evaluate(self, examples: Sequence[Example]) -> dict[str, Any]: ...
    def log_probs(self, examples: Sequence[Example]) -> list[list[float]]:
        """One for each token. It is 0 for the first, and where there is no label."""
    def reference_log_probs(self, examples: Sequence[Example]) -> list[list[float]]:
        """The same on the first weights, which a job keeps if `grpo.beta` is above 0."""
    def generate(
        self, prompts: Sequence[Sequence[int]], **options: Unpack[SampleOptions]
    ) -> list[Answer]:
        """Answers from the live weights, in a job whose `train.objective` is `"grpo"`."""
    def set_temperature(self, temperature: float) -> None: ...
    def save(self, folder: StrPath) -> None: ...
    def checkpoint(self, folder: StrPath) -> None: ...
    def poll_events(self, on_event: OnEvent | None = None) -> None: ...
    def trace(self) -> dict[str, Any]: ...
    def close(self) -> None:
        """Frees its memory now."""

def execute(line: list[str]) -> int: ...
def output_dir(recipe: Recipe, set: Settings) -> Path: ...
def finetune(
    recipe: Recipe,
    set: Settings,
    resume: bool,
    overwrite: bool,
    rewards: list[WeightedReward],
    on_event: OnEvent,
) -> Path | None: ...
def plan(recipe: Recipe, set: Settings, machine: str | None, ram: str | None) -> dict[str, Any]: ...
def evaluate(
    path: StrPath, set: Settings, generate: bool, options: Mapping[str, Any], on_event: OnEvent
) -> dict[str, Any]: ...
def generate(
    model: StrPath, prompts: list[Any], options: Mapping[str, Any], on_event: OnEvent
) -> list[Answer]: ...
def merge(run: StrPath, out: StrPath, options: Mapping[str, Any], on_event: OnEvent) -> None: ...
def export(model: StrPath, out: StrPath, options: Mapping[str, Any], on_event: OnEvent) -> Path: ...
