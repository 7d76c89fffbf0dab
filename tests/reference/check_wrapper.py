"""Checks what rpipe saves of a multimodal model against transformers' multimodal class and PEFT.

Usage: python tests/reference/check_wrapper.py RPIPE [NAME...], where each NAME is a case in
cases.py. The default is every case that has a wrapper.

- PEFT loads a new all-linear adapter whole, adapts nothing else, and gives rpipe's loss.
- The merge and a full fine-tune load with no key missing or unexpected, and give rpipe's loss.
- Their files have the base's names and shapes, and the bytes of its other towers.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from cases import CASES
from record import BATCH_SIZE, HERE, auto_class, backward, load_model, make_rows
from safetensors.torch import load_file

TOLERANCE = 1e-5
TEXT_MODEL = ("model.language_model.", "lm_head.")
TEXT_TENSORS = ("layers.", "embed_tokens", "per_layer_", "hyper_connection_", "norm.", "lm_head.")


def finetune(binary: Path, recipe: Path, run: str, *settings: str) -> float:
    """Trains into `run`, beside the recipe, and returns the first step's loss."""
    common = [f"output.dir={run}", 'hardware.devices=["cpu"]', "train.precision=f32"]
    flags = [f"--set={setting}" for setting in [*common, *settings]]
    rpipe(binary, recipe.parent, "finetune", recipe.name, *flags)
    lines = (recipe.parent / run / "metrics.jsonl").read_text().splitlines()
    return next(float(step["loss"]) for step in map(json.loads, lines) if "loss" in step)


def rpipe(binary: Path, folder: Path, *arguments: str) -> None:
    done = subprocess.run([binary, *arguments], cwd=folder, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()


def difference(model: Any, ours: float) -> float:
    """How far its loss on the first batch is from rpipe's."""
    error = abs(ours / backward(model, make_rows()[:BATCH_SIZE]) - 1)
    assert error < TOLERANCE, error
    return error


def with_adapter(base: Path, adapter: Path) -> Any:
    model = peft.PeftModel.from_pretrained(load_model(base), adapter, is_trainable=True)
    saved = load_file(adapter / "adapter_model.safetensors")
    loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert saved.keys() == loaded.keys(), saved.keys() ^ loaded.keys()
    assert all(torch.equal(saved[name], loaded[name]) for name in saved)
    return model


def is_text(stored_name: str) -> bool:
    """Whether it is the text model's, under any generation of prefixes."""
    parts = stored_name.split(".")
    while parts[0] in ("model", "language_model"):
        del parts[0]
    return ".".join(parts).startswith(TEXT_TENSORS)


def check_files(base: Path, result: Path) -> int:
    """Returns how many tensors were carried."""
    before = load_file(base / "model.safetensors")
    after = load_file(result / "model.safetensors")
    shapes = {name: tensor.shape for name, tensor in before.items()}
    assert shapes == {name: tensor.shape for name, tensor in after.items()}
    carried = [name for name in before if not is_text(name)]
    for name in carried:
        assert before[name].dtype == after[name].dtype, name
        assert torch.equal(before[name], after[name]), name
    return len(carried)


def loaded_whole(base: Path, result: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(result)
    model, report = auto_class(config).from_pretrained(result, output_loading_info=True)
    assert not any(report.values()), report
    original = load_model(base).state_dict()
    for name, weight in model.state_dict().items():
        assert name.startswith(TEXT_MODEL) or torch.equal(weight.float(), original[name]), name
    return load_model(result)


def check(binary: Path, folder: Path) -> str:
    base = folder / "model"
    full = folder / "full.toml"
    lora = folder / "new.toml"
    lora.write_text((folder / "recipe.toml").read_text().replace('from = "start"', "rank = 2"))

    finetune(binary, lora, "lora")
    ours = finetune(binary, lora, "probe", "lora.from=lora/adapter", "train.steps=1")
    of_adapter = difference(with_adapter(base, folder / "lora/adapter"), ours)

    rpipe(binary, folder, "merge", "lora", "--out", "merged", "--dtype", "f32")
    carried = check_files(base, folder / "merged")
    of_merge = difference(loaded_whole(base, folder / "merged"), ours)

    finetune(binary, full, "whole")
    check_files(base, folder / "whole/model")
    ours = finetune(binary, full, "again", "model.path=whole/model", "train.steps=1")
    of_full = difference(loaded_whole(base, folder / "whole/model"), ours)
    return (
        f"{carried} tensors carried; the loss differs by {of_adapter:.1e} in PEFT, "
        f"{of_merge:.1e} merged, and {of_full:.1e} after a full fine-tune"
    )


def main() -> None:
    transformers.logging.disable_progress_bar()
    binary = Path(sys.argv[1]).resolve()
    for name in sys.argv[2:] or [name for name, case in CASES.items() if case.wrapper]:
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(HERE / "rows.jsonl", scratch)
            folder = shutil.copytree(HERE / name, Path(scratch, name))
            print(f"{name}: {check(binary, folder)}")


if __name__ == "__main__":
    main()
