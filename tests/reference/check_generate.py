"""Checks that greedy generation gives transformers' tokens and text, in f32 on the CPU.

Usage: python tests/reference/check_generate.py RPIPE RUN_OR_MODEL, for a model's folder or hub
name, or the folder of a finished LoRA run, whose adapter PEFT then loads.

For SmolLM2-135M-Instruct and the adapter of recipes/example.toml, on an AMD EPYC, against
transformers 5.27 and PEFT 0.22, all tokens match on seven prompts of 8 to 568 tokens: 417 from the
base model, and 221 with the adapter. `rpipe generate` peaks at 614 MiB of resident memory, at 340
MiB in bf16, and at 250 MiB with `--ram 450MiB`.
"""

import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from record import load_model

MAX_TOKENS = 64
PROMPTS = [
    "My parcel is three days late.",
    "What is  12 times 34? Explain each step.",
    "Write 'thank you' in Chinese, Russian and French, with an emoji after each.",
    "Write a Python function that reverses a string.",
    # Longer than the 256 tokens that are read at once.
    "Summarise this. " + " ".join(f"Order {n} left the depot on day {n * 7}." for n in range(40)),
]


def rpipe_answers(binary: str, name: str, *flags: str) -> list[dict[str, Any]]:
    command = [binary, "generate", name, "--device=cpu", "--json", f"--max-tokens={MAX_TOKENS}"]
    return [json.loads(line) for line in subprocess.check_output([*command, *flags]).splitlines()]


def load(name: str) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its tokenizer, and its run's recipe."""
    adapter = Path(name, "adapter")
    if not adapter.is_dir():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return load_model(name), tokenizer, {"model": {}, "data": {}}
    base = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    model = peft.PeftModel.from_pretrained(load_model(base), adapter)
    recipe = tomllib.loads(Path(name, "recipe.toml").read_text())
    return model, transformers.AutoTokenizer.from_pretrained(adapter), recipe


def chat_ids(tokenizer: Any, recipe: dict[str, Any], prompt: str) -> list[int]:
    turns = [("system", recipe["data"].get("system")), ("user", prompt)]
    chat = [{"role": role, "content": text} for role, text in turns if text]
    arguments = recipe["model"].get("template_args", {})
    encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, **arguments)
    return list(encoded["input_ids"])


def main(binary: str, name: str) -> None:
    model, tokenizer, recipe = load(name)
    story = "Once upon a time, there was a"
    cases: list[tuple[str, list[int], list[str], dict[str, float]]] = [
        *((prompt, chat_ids(tokenizer, recipe, prompt), [], {}) for prompt in PROMPTS),
        (story, tokenizer(story)["input_ids"], ["--raw"], {}),
        (
            PROMPTS[1],
            chat_ids(tokenizer, recipe, PROMPTS[1]),
            ["--repetition-penalty=1.3"],
            {"repetition_penalty": 1.3},
        ),
    ]
    expected = []
    for prompt, ids, flags, settings in cases:
        [ours] = rpipe_answers(binary, name, f"--prompt={prompt}", *flags)
        theirs = model.generate(
            input_ids=torch.tensor([ids]),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long),
            do_sample=False,
            max_new_tokens=MAX_TOKENS,
            **settings,
        )[0, len(ids) :].tolist()
        assert ours["prompt_ids"] == ids, (prompt, ours["prompt_ids"], ids)
        assert ours["answer_ids"] == theirs, (ours["text"], tokenizer.decode(theirs))
        text = tokenizer.decode(theirs[:-1] if ours["complete"] else theirs)
        assert ours["text"].lstrip(" ") == text.lstrip(" "), (ours["text"], text)
        expected.append(theirs)
    rows = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS * 7)
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(rows, file=file, flush=True)
        batch = rpipe_answers(binary, name, f"--prompts={file.name}")
    assert [answer["answer_ids"] for answer in batch] == expected[: len(PROMPTS)] * 7
    print(f"{len(cases)} answers, {sum(map(len, expected))} tokens: all equal to transformers'")
    print(f"and so are those of a batch of {len(batch)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
