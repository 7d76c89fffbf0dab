"""Checks that llama.cpp gives rpipe's tokens, and rpipe's greedy answers from an f16 export.

Usage: python tests/reference/check_gguf.py RPIPE [NAME_OR_MODEL...], with llama-server on the path.
A name is one of cases.py's, whose tiny model is given a tokenizer of its family's kind, and a LoRA
run. Anything else is a run's folder, or a model. By default, every case that llama.cpp runs.

A small fault seldom changes an answer, so a tiny model must also give the log-probabilities
that it has in transformers.
"""

import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from cases import CASES, FULL, SLIDING
from gguf_tokenizers import CONTROL, END, SIZE, write_tokenizer
from record import HERE, load_model, write_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig

MAX_TOKENS = 16
LIKELIEST = 10
# Log-probabilities closer than this may change places in f16.
TIE = 0.005
# A fault in RoPE or in a window grows with the length.
PROMPTS = [
    "My parcel is three days late. " * 8 + "Where is it?",
    "What's  1234 times 56?\n\n\tIt ISN'T easy: a/b, été, 谢谢 and 😀." * 3,
]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
DELTA_NET = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "rms_norm_eps": 1e-6}
ALTERNATING = {"num_hidden_layers": 4, "layer_types": ["linear_attention", FULL] * 2}
# Its n-grams stop at the end of a turn.
QWEN4 = (
    DELTA_NET | ALTERNATING | {"output_gate_type": "sigmoid", "eos_token_id": CONTROL.index(END)}
)
# llama.cpp chooses its factors by the size of its context, and not by the length of the text.
LONG_ROPE = {"original_max_position_embeddings": 256, "max_position_embeddings": 1024}
# Each case's kind of tokenizer, and the keys that give it the form of its published models.
FORMS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama2": ("llama2", {}),
    "llama3": ("llama3", {}),
    "mistral": ("llama2", {"sliding_window": None}),
    "mixtral": ("llama2", {}),
    "ministral3": ("tekken", {}),
    "mistral3": ("tekken", {}),
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "qwen2_5_vl": ("qwen2", {"use_sliding_window": False}),
    "qwen3": ("qwen2", {"attention_bias": False, "rope_parameters": YARN}),
    "qwen3_moe": ("qwen2", {"mlp_only_layers": [], "norm_topk_prob": True}),
    "qwen3_vl": ("qwen2", {}),
    "qwen3_vl_moe": ("qwen2", {"mlp_only_layers": []}),
    "qwen3_5": (
        "qwen3.5",
        DELTA_NET | ALTERNATING | {"linear_num_key_heads": 3, "linear_num_value_heads": 6},
    ),
    "qwen3_5_moe": ("qwen3.5", DELTA_NET),
    "qwen4_moe": ("qwen3.5", QWEN4 | {"ple_layer_ids": [1]}),
    "qwen4_exp_text": (
        "qwen3.5",
        QWEN4 | {"ple_layer_ids": [3], "ple_embed_dim": 32, "norm_topk_prob": True},
    ),
    "gpt_oss": ("o200k", {"swiglu_limit": 7.0}),
    "smollm3": (
        "llama3",
        {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False},
    ),
    "granite": ("llama3", {}),
    "granitemoe": ("llama3", {}),
    "olmo2": ("llama3", {}),
    "olmo3": (
        "llama3",
        {"num_hidden_layers": 4, "layer_types": [SLIDING] * 3 + [FULL], "rope_theta": 5e5},
    ),
    "phi3": ("o200k", {"sliding_window": None, **LONG_ROPE}),
    "gemma3_text": ("gemma", {}),
    "gemma3": ("gemma", {"num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]}),
    "gemma4": ("gemma", {"vocab_size_per_layer_input": SIZE}),
    "gemma4_text": ("gemma", {}),
    "gemma4_unified": ("gemma", {}),
}


def rpipe(binary: str, *arguments: object) -> str:
    done = subprocess.run([binary, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def mute_parts_of_characters(model: Path) -> None:
    """llama-server fails on an answer that is not UTF-8."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    parts = [id_ for id_ in range(SIZE) if "\ufffd" in tokenizer.decode([id_])]
    for file in model.glob("*.safetensors"):
        tensors = load_file(file)
        for name, tensor in tensors.items():
            if name.endswith(("embed_tokens.weight", "lm_head.weight")):
                tensor[parts] *= 0.1
        save_file(tensors, file, {"format": "pt"})


def write_tiny(name: str, model: Path) -> None:
    kind, keys = FORMS[name]
    torch.manual_seed(1)
    config = CASES[name].config | keys | {"vocab_size": SIZE}
    respell = {key: keys.get(key, old) if old else old for key, old in CASES[name].respell.items()}
    write_model(replace(CASES[name], config=config, respell=respell), model)
    write_tokenizer(kind, model)
    mute_parts_of_characters(model)


def train_tiny(binary: str, name: str, folder: Path) -> str:
    write_tiny(name, folder / "model")
    (folder / "recipe.toml").write_text(f"""\
model.path = "model"
data.train = "{HERE / "rows.jsonl"}"
train = {{ steps = 2, warmup_steps = 0, learning_rate = 0.003 }}
lora.rank = 2
hardware.devices = ["cpu"]
output.dir = "run"
""")
    rpipe(binary, "finetune", folder / "recipe.toml")
    return str(folder / "run")


def post(url: str, **body: object) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        return json.load(reply)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def running(command: list[str], health_url: str, log: Path) -> Iterator[None]:
    """A server, from when it answers."""
    with log.open("w") as out:
        server = subprocess.Popen(command, stdout=out, stderr=out)
    try:
        while server.poll() is None:
            with contextlib.suppress(urllib.error.URLError):
                urllib.request.urlopen(health_url).close()
                break
            time.sleep(0.1)
        else:
            raise RuntimeError(log.read_text()[-1500:])
        yield
    finally:
        server.terminate()
        server.wait()


@contextlib.contextmanager
def serving(file: Path) -> Iterator[str]:
    """The address of a llama-server that rounds as little as it can."""
    port = free_port()
    flags = f"--port {port} -c 256 -np 1 -fa off -ctk f32 -ctv f32 --no-warmup --no-jinja"
    command = ["llama-server", "-m", str(file), *flags.split(), "--chat-template", "chatml"]
    url = f"http://127.0.0.1:{port}"
    with running(command, f"{url}/health", file.with_suffix(".log")):
        yield url


def generate(binary: str, model: str, prompt: str, *flags: str) -> Any:
    flags += ("--device=cpu", "--json", f"--max-tokens={MAX_TOKENS}", "--repetition-penalty=1")
    return json.loads(rpipe(binary, "generate", model, f"--prompt={prompt}", *flags))


def greedy(url: str, prompt_ids: list[int], count: int) -> list[Any]:
    """The tokens of llama.cpp's answer, each with the likeliest ones."""
    settings = {"temperature": 0, "cache_prompt": False, "n_probs": LIKELIEST}
    reply = post(f"{url}/completion", prompt=prompt_ids, n_predict=count, **settings)
    return reply["completion_probabilities"]


def check_answers(binary: str, model: str, file: Path) -> str:
    rpipe(binary, "export", model, "--out", file)
    count = 0
    ties = ""
    with serving(file) as url:
        for prompt in PROMPTS:
            plain = generate(binary, model, prompt, "--raw")["prompt_ids"]
            tokens = post(f"{url}/tokenize", content=prompt)["tokens"]
            assert tokens in (plain, plain[1:]), f"the tokens {tokens} should be {plain}"
            ours = generate(binary, model, prompt)
            choices = greedy(url, ours["prompt_ids"], len(ours["answer_ids"]))
            for token, theirs in zip(ours["answer_ids"], choices, strict=False):
                if token != theirs["id"]:
                    best, second, *_ = theirs["top_logprobs"]
                    gap = best["logprob"] - second["logprob"]
                    assert second["id"] == token and gap < TIE, f"{theirs} should be {token}"
                    ties += f"; an answer parts at a tie, of {gap:.4f}"
                    break
                count += 1
    assert count >= MAX_TOKENS, f"only {count} tokens were compared"
    return f"the tokens match, as do {count} greedy ones{ties}"


def reference_config(model: str) -> Any:
    config = AutoConfig.from_pretrained(model)
    if config.model_type == "gpt_oss":
        # llama.cpp truncates YaRN's ramp, whatever a file says.
        config.rope_parameters["truncate"] = True
    return config


def check_logprobs(binary: str, model: str, file: Path) -> str:
    """For a model with no adapter, whose 16-bit weights hardly change in f16."""
    rpipe(binary, "export", model, "--out", file)
    reference = load_model(model, config=reference_config(model))
    errors = []
    with serving(file) as url, torch.no_grad():
        for prompt in PROMPTS:
            ids = generate(binary, model, prompt)["prompt_ids"]
            choices = greedy(url, ids, MAX_TOKENS)
            text = torch.tensor([ids + [choice["id"] for choice in choices[:-1]]])
            logprobs = reference(input_ids=text).logits[0, len(ids) - 1 :].log_softmax(-1)
            for choice, exact in zip(choices, logprobs, strict=True):
                likeliest = choice["top_logprobs"]
                errors.append(max(abs(it["logprob"] - exact[it["id"]].item()) for it in likeliest))
    # Rounding can change a token's experts, so the largest error says little.
    error = statistics.median(errors)
    assert error < TIE, f"the log-probabilities are off by {error:.5f}"
    return f"the log-probabilities match to {error:.5f}"


def check(binary: str, name: str, folder: Path) -> str:
    if name not in FORMS:
        return check_answers(binary, name, folder / "model.gguf")
    run = train_tiny(binary, name, folder)
    answers = check_answers(binary, run, folder / "run.gguf")
    logprobs = check_logprobs(binary, str(folder / "model"), folder / "base.gguf")
    return f"{answers}; {logprobs}"


def check_each(names: Iterable[str], check: Callable[[str, Path], str]) -> None:
    failed = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                print(f"{name}: {check(name, Path(scratch))}", flush=True)
            except (AssertionError, RuntimeError, urllib.error.HTTPError) as fault:
                print(f"{name}: FAILED: {fault}", flush=True)
                failed.append(name)
    if failed:
        sys.exit(f"these failed: {' '.join(failed)}")


def main() -> None:
    binary, *names = sys.argv[1:]
    check_each(names or FORMS, lambda name, folder: check(binary, name, folder))


if __name__ == "__main__":
    main()
