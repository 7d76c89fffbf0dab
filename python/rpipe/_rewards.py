"""Reward functions with TRL's signature."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any


def _discard(*_: object, **__: object) -> None:
    pass


@dataclass(frozen=True)
class WeightedReward:
    function: Callable[..., Any]
    weight: float

    def score(self, completions: list[dict[str, Any]]) -> list[float]:
        """Each completion has the `answer`, and the `row` of its prompt."""
        rows = [completion["row"] for completion in completions]
        answers = [completion["answer"] for completion in completions]
        names = dict.fromkeys(name for row in rows for name in row if name != "prompt")
        arguments = {name: [row.get(name) for row in rows] for name in names} | {
            "prompts": [row["prompt"] for row in rows],
            "completions": [
                [{"role": "assistant", "content": answer["text"]}]
                if isinstance(row["prompt"], list)
                else answer["text"]
                for row, answer in zip(rows, answers, strict=True)
            ],
            "completion_ids": [answer["answer_ids"] for answer in answers],
        }
        scores = self.function(
            **arguments, trainer_state=None, log_extra=_discard, log_metric=_discard
        )
        if inspect.iscoroutine(scores):
            # In a notebook, this thread has an event loop already.
            with ThreadPoolExecutor(1) as pool:
                scores = pool.submit(asyncio.run, scores).result()
        return [0.0 if score is None else float(score) for score in scores]
