"""Records what PyTorch + PEFT make of tiny models, for the tests in tests/cli to compare against.

Run `python tests/reference/record.py [NAME...]` to write the folders beside it again. Each holds a
checkpoint, the adapter to start from, a recipe, and for each update mode the steps' figures and
the trained adapter. For full fine-tuning there is `full.toml`, and in `full/` each mode's figures
and what it added to each tensor.
"""

import copy
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from cases import CASES, Case, Wrapper
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
STEPS = 8
BATCH_SIZE = 4
ROWS = 22  # The sixth step is short, and the seventh starts a second epoch.
LEARNING_RATE = 0.004
WARMUP_STEPS = 2
WEIGHT_DECAY = 0.1
BETAS = (0.8, 0.95)
SMALLEST_VOCABULARY = 97
# The modes of full fine-tuning: train.update and train.max_grad_norm.
FULL_MODES = {"clipped": ("exact", 1.0), "unclipped": ("exact", 0.0), "delayed": ("delayed", 1.0)}


def make_rows() -> list[dict[str, list[int]]]:
    """Counting sequences, which can be learnt, with some targets masked."""
    draw = random.Random(1)
    rows = []
    for index in range(ROWS):
        length = {3: 2, 9: 70}.get(index, draw.randint(5, 45))
        start, stride = draw.randrange(12), draw.choice([1, 2])
        ids = [(start + stride * at) % 12 * 8 + draw.randrange(2) for at in range(length)]
        assert max(ids) < SMALLEST_VOCABULARY
        prompt = draw.randrange(length - 1)
        labels = [-100 if at < prompt or at % 11 == 10 else id_ for at, id_ in enumerate(ids)]
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def is_vector(name: str, weight: torch.Tensor) -> bool:
    """Biases, norm weights and sinks."""
    return weight.ndim == 1 or name.endswith("bias")


def auto_class(config: Any) -> Any:
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def as_stored(wrapper: Wrapper, model: Any) -> dict[str, torch.Tensor]:
    """A wrapper's tensors as its files are to have them. A tied head is left out."""
    stored = {}
    factors = {name: it for name, it in model.named_buffers() if name in model.state_dict()}
    for name, weight in (dict(model.named_parameters()) | factors).items():
        tensor = weight.data.mT if name.endswith(wrapper.transposed) else weight.data
        prefix = next((prefix for prefix in wrapper.prefixes if name.startswith(prefix)), "")
        stored_name = wrapper.prefixes.get(prefix, "") + name.removeprefix(prefix)
        stored[stored_name] = tensor.clone(memory_format=torch.contiguous_format)
    return stored


def write_model(case: Case, folder: Path) -> None:
    keys = {"max_position_embeddings": 256, "bos_token_id": None, "eos_token_id": None}
    keys = keys | case.config
    if case.wrapper:
        keys = case.wrapper.config | {"text_config": keys}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
    model = auto_class(config).from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            is_centred = name.endswith("weight") and not weight.data.any()
            weight.data.uniform_(0.5, 1.5).sub_(float(is_centred))
        elif name.endswith("scale"):
            weight.data.uniform_(0.5, 1.5)
        elif name.endswith("A_log"):
            # So that the state lasts for a chunk, or at least for a few tokens.
            weight.data.uniform_(-4.5, -1.5)
        elif is_vector(name, weight):
            weight.data.normal_(0.0, 0.3)
        else:
            weight.data.normal_(0.0, weight.shape[1] ** -0.5)
        if name.endswith("router.bias"):
            # No token ever chooses this expert.
            weight.data[3:4] = -30.0
        weight.data.mul_(next((it for end, it in case.factors.items() if name.endswith(end)), 1))
        weight.data.add_(next((it for end, it in case.means.items() if name.endswith(end)), 0))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2)
    model.to(case.dtype).save_pretrained(folder, max_shard_size=case.shard_size)
    (folder / "generation_config.json").unlink()
    if case.wrapper or case.extras:
        extras = {name: torch.randn(shape).to(case.dtype) for name, shape in case.extras.items()}
        save_file(as_saved(case, model) | extras, folder / "model.safetensors", {"format": "pt"})
    saved = json.loads((folder / "config.json").read_text())
    if case.wrapper and case.wrapper.is_flat:
        saved = saved.pop("text_config") | saved
    saved |= case.respell
    kept = {key: value for key, value in saved.items() if case.respell.get(key, True) is not None}
    (folder / "config.json").write_text(json.dumps(kept, indent=2) + "\n")


def load_model(folder: Path | str, **keys: Any) -> Any:
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        **keys,
    )


def write_start(case: Case, folder: Path) -> None:
    lora = peft.LoraConfig(
        r=case.rank,
        lora_alpha=7,
        target_modules=case.targets,
        target_parameters=case.parameters,
        task_type="CAUSAL_LM",
    )
    model = peft.get_peft_model(load_model(folder / "model"), lora)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0.0, case.start_deviation)
    model.peft_config["default"].base_model_name_or_path = "model"
    model.save_pretrained(folder / "start", save_embedding_layers=False)
    (folder / "start/README.md").unlink()


def write_recipe(case: Case, path: Path, method: str, max_grad_norm: float) -> None:
    path.write_text(f"""\
[model]
path = "model"

[data]
train = "../rows.jsonl"
max_length = 128
shuffle = false

{method}
steps = {STEPS}
batch_size = {BATCH_SIZE}
learning_rate = {LEARNING_RATE}
lr_schedule = "{case.schedule}"
warmup_steps = {WARMUP_STEPS}
weight_decay = {WEIGHT_DECAY}
betas = {list(BETAS)}
max_grad_norm = {max_grad_norm}
""")


def backward(model: Any, batch: list[dict[str, list[int]]]) -> float:
    targets = sum(label != -100 for row in batch for label in row["labels"][1:])
    total = 0.0
    for row in batch:
        inputs = {key: torch.tensor([values]) for key, values in row.items()}
        loss = model(**inputs, num_items_in_batch=targets).loss
        loss.backward()
        total += loss.item()
    return total


def train(
    case: Case, model: Any, rows: list[dict[str, list[int]]], update: str, max_grad_norm: float
) -> list[dict[str, float]]:
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    weights = list(named.values())
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    groups = [
        {
            "params": [w for name, w in named.items() if (name in decayed) == decays],
            "weight_decay": decay,
        }
        for decays, decay in [(False, 0.0), (True, WEIGHT_DECAY)]
    ]
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE, BETAS)
    curve = case.schedule.replace("constant", "constant_with_warmup")
    schedule = transformers.get_scheduler(curve, optimizer, WARMUP_STEPS, STEPS)
    batches = [rows[at : at + BATCH_SIZE] for at in range(0, len(rows), BATCH_SIZE)]

    def swap(values: list[torch.Tensor]) -> list[torch.Tensor]:
        replaced = [weight.data.clone() for weight in weights]
        for weight, value in zip(weights, values, strict=True):
            weight.data.copy_(value)
        return replaced

    older = [weight.data.clone() for weight in weights]
    steps = []
    for step in range(STEPS):
        if update == "delayed":
            older = swap(older)
        loss = backward(model, batches[step % len(batches)])
        if update == "delayed":
            swap(older)
        norm = torch.nn.utils.clip_grad_norm_(weights, max_grad_norm or float("inf"))
        rate = schedule.get_last_lr()[0]
        steps.append({"loss": loss, "grad_norm": norm.item(), "learning_rate": rate})
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return steps


def record_lora(case: Case, folder: Path, rows: list[dict[str, list[int]]], update: str) -> None:
    model = peft.PeftModel.from_pretrained(
        load_model(folder / "model"), folder / "start", is_trainable=True
    )
    write_lines(folder / f"{update}.jsonl", train(case, model, rows, update, case.max_grad_norm))
    adapter = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    save_file(adapter, folder / f"{update}.safetensors")


def as_saved(case: Case, model: Any) -> dict[str, torch.Tensor]:
    """Its tensors as its checkpoint has them, which may be expert by expert."""
    if case.wrapper:
        return as_stored(case.wrapper, model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {name: it.clone() for name, it in load_file(f"{folder}/model.safetensors").items()}


def record_full(case: Case, folder: Path, rows: list[dict[str, list[int]]], mode: str) -> None:
    model = load_model(folder / "model")
    for name, weight in model.named_parameters():
        weight.requires_grad_("ngram_embedding" not in name)
    start = as_saved(case, model)
    assert (
        any(name.endswith("lm_head.weight") for name in start) != model.config.tie_word_embeddings
    )
    steps = train(case, model, rows, *FULL_MODES[mode])
    assert min(step["grad_norm"] for step in steps) > FULL_MODES[mode][1], "clipping must bite"
    write_lines(folder / f"full/{mode}.jsonl", steps)
    updates = {name: weight - start[name] for name, weight in as_saved(case, model).items()}
    # The tests expect all else to be unchanged, such as a vision tower or an indexer.
    updates = {name: update for name, update in updates.items() if update.any()}
    # f16 halves the files, and takes a small part of the 1% that the tests allow.
    assert all((u.half() - u).norm() < 5e-4 * u.norm() for u in updates.values())
    save_file({name: u.half() for name, u in updates.items()}, folder / f"full/{mode}.safetensors")


def write_lines(path: Path, records: list[Any]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def main() -> None:
    rows = make_rows()
    write_lines(HERE / "rows.jsonl", rows)
    for name in sys.argv[1:] or CASES:
        case = CASES[name]
        torch.manual_seed(1)
        folder = HERE / name
        shutil.rmtree(folder, ignore_errors=True)
        write_model(case, folder / "model")
        write_start(case, folder)
        lora = '[lora]\nfrom = "start"\n\n[train]'
        write_recipe(case, folder / "recipe.toml", lora, case.max_grad_norm)
        for update in ("exact", "delayed"):
            record_lora(case, folder, rows, update)
        full = '[train]\nmethod = "full"'
        write_recipe(case, folder / "full.toml", full, FULL_MODES["clipped"][1])
        (folder / "full").mkdir()
        for mode in FULL_MODES:
            record_full(case, folder, rows, mode)


if __name__ == "__main__":
    main()
