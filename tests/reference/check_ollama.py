"""Checks that Ollama gives transformers' log-probabilities from an f16 export.

Usage: python tests/reference/check_ollama.py RPIPE [NAME...], with ollama on the path.
The names are those of check_gguf.py. Ollama runs many families by code of its own, which reads
other keys than llama.cpp does. This starts a server of its own, whose models are thrown away.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from check_gguf import (
    FORMS,
    LIKELIEST,
    PROMPTS,
    check_each,
    free_port,
    generate,
    post,
    reference_config,
    rpipe,
    running,
    write_tiny,
)
from record import load_model
from tokenizers import Tokenizer

# Ollama keeps keys and values in f16.
LIMIT = 0.02
# Ollama lacks Qwen4, and takes every sixth layer of Gemma 3, and no other, for one with no window.
NAMES = [name for name in FORMS if not name.startswith(("qwen4", "gemma3_text"))]
# In these, its sliding window holds one token too many.
WIDER_WINDOWS = ("gpt_oss", "gemma3", "gemma4")
TEXTS = [prompt[start:] for prompt in PROMPTS for start in (0, 3, 10, 20)]
OPTIONS = {"temperature": 0, "num_predict": 1, "num_ctx": 256}


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    host = f"127.0.0.1:{free_port()}"
    os.environ |= {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(folder), "OLLAMA_NO_CLOUD": "true"}
    with running(["ollama", "serve"], f"http://{host}", folder / "ollama.log"):
        yield f"http://{host}/api"


def create(binary: str, model: Path, name: str) -> None:
    """Exports a model or a run beside its folder, and gives that to Ollama."""
    rpipe(binary, "export", model, "--out", model.with_suffix(".gguf"))
    command = ["ollama", "create", name, "-f", str(model.with_suffix(".Modelfile"))]
    subprocess.run(command, check=True, capture_output=True)


def load_reference(name: str, model: str) -> Any:
    config = reference_config(model)
    if name.startswith(WIDER_WINDOWS):
        config.get_text_config().sliding_window += 1
    return load_model(model, config=config)


def check(binary: str, name: str, url: str, folder: Path) -> str:
    write_tiny(name, folder / "model")
    model = str(folder / "model")
    create(binary, folder / "model", name)
    reference = load_reference(name, model)
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    errors = []
    for text in TEXTS:
        ids = generate(binary, model, text)["prompt_ids"]
        # Ollama gives any Gemma 4 the published template, so that one's prompts are sent raw.
        is_raw = name.startswith("gemma4")
        reply = post(
            f"{url}/generate",
            model=name,
            prompt=tokenizer.decode(ids, skip_special_tokens=False) if is_raw else text,
            raw=is_raw,
            stream=False,
            logprobs=True,
            top_logprobs=LIKELIEST,
            options=OPTIONS,
        )
        count = reply["prompt_eval_count"]
        assert count == len(ids), f"a prompt has {count} tokens, and should have {len(ids)}"
        with torch.no_grad():
            logprobs = reference(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1)
        # Ollama gives no ids, so the likeliest tokens are compared by their rank.
        found = torch.tensor([it["logprob"] for it in reply["logprobs"][0]["top_logprobs"]])
        errors.append((found - logprobs.topk(LIKELIEST).values).abs().max().item())
    error = statistics.median(errors)
    assert error < LIMIT, f"the log-probabilities are off by {error:.4f}"
    return f"the prompts are as long, and the log-probabilities match to {error:.4f}"


def main(check: Callable[[str, str, str, Path], str], all_names: Iterable[str]) -> None:
    """Checks the names of the command line, or all, against one server."""
    binary, *names = sys.argv[1:]
    with tempfile.TemporaryDirectory() as store, serving(Path(store)) as url:
        check_each(names or all_names, lambda name, folder: check(binary, name, url, folder))


if __name__ == "__main__":
    main(check, NAMES)
