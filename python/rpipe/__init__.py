"""Fine-tune large language models on one machine with consumer GPUs.

    run = rpipe.finetune("recipe.toml", train=rows)
    print(run.generate(["Hello"])[0]["text"])
    run.export("model.gguf")

A recipe is the path of a TOML file, or a dict of its sections. Results are dicts with the fields
that the `rpipe` command prints with `--json`.
"""

from importlib.metadata import version

from ._errors import Error, RpipeWarning, RunError, SetupError
from ._native import Job, StepHandle, Trainer
from ._results import Run, evaluate, export, generate, merge
from ._training import finetune, plan
from ._types import Answer, Event, Example

__version__ = version("rpipe")
__all__ = [
    "Answer",
    "Error",
    "Event",
    "Example",
    "Job",
    "RpipeWarning",
    "Run",
    "RunError",
    "SetupError",
    "StepHandle",
    "Trainer",
    "evaluate",
    "export",
    "finetune",
    "generate",
    "merge",
    "plan",
]
