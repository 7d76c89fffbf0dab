"""A saved result's held-out loss, as transformers measures it."""

from collections.abc import Iterable
from typing import Any

import torch

# `input_ids` and `labels`, as `rpipe data --json` prints them.
Row = dict[str, list[int]]


def mean_loss(model: Any, rows: Iterable[Row]) -> float:
    """Over the loss tokens of all rows."""
    total = 0.0
    targets = 0
    for row in rows:
        inputs = {key: torch.tensor([row[key]]) for key in ("input_ids", "labels")}
        with torch.no_grad():
            total += float(model(**inputs, num_items_in_batch=1).loss)
        targets += sum(label != -100 for label in row["labels"][1:])
    return total / targets
