"""The shapes of what goes in and comes out."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypedDict

StrPath: TypeAlias = str | os.PathLike[str]
Recipe: TypeAlias = StrPath | Mapping[str, Any]
Settings: TypeAlias = Mapping[str, Any]
"""Values for keys such as `train.steps`, in place of the recipe's."""
Event: TypeAlias = dict[str, Any]
"""A line of `rpipe finetune --json`. Its `event` names its kind."""
OnEvent: TypeAlias = Callable[[Event], object]


class Answer(TypedDict):
    """A line of `rpipe generate --json`."""

    text: str
    complete: bool
    prompt_ids: list[int]
    answer_ids: list[int]


class _Tokens(TypedDict):
    input_ids: list[int]
    labels: list[int]


class Example(_Tokens, total=False):
    """As in transformers, the labels are not shifted, and -100 is outside the loss."""

    weights: list[float]


class BaseOptions(TypedDict, total=False):
    base: StrPath
    quantized_base: bool


class MergeOptions(BaseOptions, total=False):
    dtype: str


class ExportOptions(BaseOptions, total=False):
    type: str


class EvaluateOptions(TypedDict, total=False):
    base: StrPath
    max_tokens: int


class SampleOptions(TypedDict, total=False):
    max_tokens: int
    temperature: float
    seed: int


class GenerateOptions(BaseOptions, SampleOptions, total=False):
    system: str
    raw: bool
    top_k: int
    top_p: float
    repetition_penalty: float
    device: str
    precision: str
    vram: str
    ram: str
