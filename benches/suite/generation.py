"""`rpipe generate`, beside transformers on many prompts and beside llama.cpp on one."""

import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from benches.suite.commands import peer_tool
from benches.suite.contest import Bench, Case, Sides, Turn, has_fast_bf16, whole_command
from benches.suite.inputs import LARGE_MODEL, SMALL_MODEL, write_questions
from benches.suite.pytorch import remembered
from benches.support import harness

PROMPTS = 32
MAX_TOKENS = 128
# The models go on with this for longer than that.
ENDLESS = "1, 2, 3, 4,"


def generate(bench: Bench, model: str, *flags: str) -> Turn:
    """A whole command's seconds, with the count of its answers' tokens."""
    command = [str(bench.rpipe), "generate", model, "--device=cpu", "--json", *flags]

    def tokens(lines: str) -> int:
        return sum(len(json.loads(line)["answer_ids"]) for line in lines.splitlines())

    return whole_command(command, tokens)


def for_each_token(turn: Turn) -> Turn:
    return replace(turn, costs=[turn.costs[0] / (turn.result or 0)])


def many(model: str, precision: str, bench: Bench) -> Sides:
    """With `precision` f32 both sides are held to it, and must write as many tokens."""
    prompts = write_questions(bench.scratch / "prompts.jsonl", PROMPTS)
    flags = [f"--prompts={prompts}", f"--max-tokens={MAX_TOKENS}", f"--precision={precision}"]

    def theirs(settings: tuple[str, str]) -> Turn:
        return for_each_token(peer_tool("answers", model, prompts, MAX_TOKENS, *settings))

    def trial(settings: tuple[str, str]) -> float:
        return remembered(bench, f"answers {model} {settings}", lambda: theirs(settings).costs[0])

    types = ["float32"] if precision == "f32" else ["float32", "bfloat16"]
    best = min(((dtype, cache) for dtype in types for cache in ("dynamic", "static")), key=trial)
    return Sides(
        lambda: for_each_token(generate(bench, model, *flags)),
        lambda: theirs(best),
        "transformers: {}, {} cache".format(*best),
        "tokens",
        tolerance=0 if precision == "f32" else 0.1,
    )


def one(model: str, precision: str, bench: Bench) -> Sides:
    """The tokens after the first. llama.cpp's side samples nothing."""
    if "LLAMA_CPP" not in os.environ:
        sys.exit("set LLAMA_CPP to a checkout of llama.cpp, with llama-bench built in build/bin")
    llama = Path(os.environ["LLAMA_CPP"])
    gguf = bench.scratch / "model.gguf"
    folder = sorted(Path(harness.hub_home()).glob(f"hub/*--{Path(model).name}/snapshots/*"))
    flags = ["--raw", f"--prompt={ENDLESS}", f"--precision={precision}"]
    convert = [sys.executable, str(llama / "convert_hf_to_gguf.py"), f"--outtype={precision}"]
    harness.run([*convert, f"--outfile={gguf}", str(folder[-1])])

    def ours() -> Turn:
        first = generate(bench, model, *flags, "--max-tokens=1")
        whole = generate(bench, model, *flags, f"--max-tokens={1 + 2 * MAX_TOKENS}")
        assert whole.result == 1 + 2 * MAX_TOKENS
        return Turn([(whole.costs[0] - first.costs[0]) / (2 * MAX_TOKENS)], whole.peak_gib)

    def theirs() -> Turn:
        cores = str(len(os.sched_getaffinity(0)))
        sizes = ["-p", "0", "-n", str(2 * MAX_TOKENS), "-r", "1", "-t", cores, "-fa", "0,1"]
        command = [str(llama / "build/bin/llama-bench"), "-m", str(gguf), "-o", "json", *sizes]
        output, peak = harness.run(command)
        return Turn([1 / max(run["avg_ts"] for run in json.loads(output))], peak)

    return Sides(ours, theirs, f"llama.cpp: {precision}", "tokens")


def streamed(model: str, vram: str, bench: Bench) -> Sides:
    def turn(count: int) -> Turn:
        prompts = bench.scratch / "prompts.jsonl"
        rows = [{"text": f"{start}, {start + 1}, {start + 2},"} for start in range(count)]
        prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = [f"--prompts={prompts}", "--max-tokens=32", f"--precision={FASTEST}"]
        return replace(generate(bench, model, f"--vram={vram}", *flags), result=None)

    return Sides(lambda: turn(PROMPTS), lambda: turn(1), "rpipe: one prompt")


FASTEST = "bf16" if has_fast_bf16() else "f32"
MODELS = [("small", "135M", SMALL_MODEL), ("large", "360M", LARGE_MODEL)]
# Half of the large model's weights.
HALF = "345MiB" if FASTEST == "bf16" else "690MiB"
CASES = [
    *(
        Case(job, size, f"{name}, {precision}", partial(sides, model, precision), target)
        for job, sides, target in [("prompts", many, 2.0), ("one-prompt", one, 1.0)]
        for size, name, model in MODELS
        for precision in dict.fromkeys(["f32", FASTEST])
    ),
    Case("streamed", "large", f"360M in {HALF}", partial(streamed, LARGE_MODEL, HALF), 0.334),
]
