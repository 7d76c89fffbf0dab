"""Records PEFT's runs with rsLoRA, DoRA and trainable tokens, from the models of record.py.

Run `python tests/reference/record_variants.py` after record.py. In a case's `variants/`, each run
has a folder with its first and its trained adapter, its metrics, and any rows of its own.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from cases import CASES
from record import HERE, STEPS, load_model, make_rows, train, write_lines
from record_tables import evaluation
from safetensors.torch import save_file

# In the rows, two tokens that the model lacks take the place of these.
REPLACED = (24, 33)
# A token that the model has, and that is trained with those.
KNOWN = 8


@dataclass
class Variant:
    case: str
    name: str
    use_rslora: bool = False
    use_dora: bool = False
    adds_tokens: bool = False


VARIANTS = [
    Variant("llama2", "rslora", use_rslora=True),
    Variant("llama2", "dora", use_dora=True),
    Variant("phi3", "dora", use_dora=True, use_rslora=True),
    Variant("qwen3_5", "dora", use_dora=True),
    Variant("granite", "tokens", adds_tokens=True),
    Variant("mistral", "tokens", adds_tokens=True),
]


def grow(model: Any) -> list[int]:
    """Gives both tables two more rows, which are their means, and returns the new ids."""
    size = model.config.vocab_size
    model.resize_token_embeddings(size + len(REPLACED), mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[size:] = table.weight.data[:size].mean(0)
    return list(range(size, size + len(REPLACED)))


def adapted(variant: Variant, base: Any, tokens: list[int]) -> Any:
    case = CASES[variant.case]
    indices = (
        tokens if base.config.tie_word_embeddings else {"embed_tokens": tokens, "lm_head": tokens}
    )
    lora = peft.LoraConfig(
        r=case.rank,
        lora_alpha=4,
        target_modules=case.targets,
        task_type="CAUSAL_LM",
        use_rslora=variant.use_rslora,
        use_dora=variant.use_dora,
        trainable_token_indices=indices if tokens else None,
    )
    model = peft.get_peft_model(base, lora)
    for name, weight in model.named_parameters():
        if "lora_B" in name or "trainable_tokens_delta" in name:
            weight.data.add_(torch.randn_like(weight), alpha=case.start_deviation)
    model.peft_config["default"].base_model_name_or_path = "model"
    return model


def record(variant: Variant, folder: Path) -> None:
    case, base = CASES[variant.case], load_model(HERE / variant.case / "model")
    added = dict(zip(REPLACED, grow(base), strict=True)) if variant.adds_tokens else {}
    rows = [
        {key: [added.get(id_, id_) for id_ in ids] for key, ids in row.items()}
        for row in make_rows()
    ]
    model = adapted(variant, base, [KNOWN, *added.values()] if added else [])
    model.save_pretrained(folder / "start", save_embedding_layers=False)
    (folder / "start/README.md").unlink()
    if added:
        write_lines(folder / "rows.jsonl", rows)
    before = evaluation(model, rows, 0)
    steps = train(case, model, rows, "exact", case.max_grad_norm)
    write_lines(folder / "metrics.jsonl", [before, *steps, evaluation(model, rows, STEPS)])
    adapter = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    save_file({key: it.clone() for key, it in adapter.items()}, folder / "trained.safetensors")


def main() -> None:
    for variant in VARIANTS:
        torch.manual_seed(1)
        folder = HERE / variant.case / "variants" / variant.name
        shutil.rmtree(folder, ignore_errors=True)
        record(variant, folder)


if __name__ == "__main__":
    main()
