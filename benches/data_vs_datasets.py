"""Times `rpipe data` on made-up chats, beside `datasets` with transformers on the same cores.

    pip install datasets transformers
    python benches/data_vs_datasets.py [--megabytes 100 1000]

The peer runs on the first size only. Its time leaves out Python's imports, and it makes no labels;
rpipe's is that of the whole command. Each starts with an empty cache, and both must come to the
same number of tokens. The largest size takes about twice its size on disk, in `--dir`.
"""

import argparse
import itertools
import json
import os
import random
import re
import resource
import sys
import tempfile
import time
from pathlib import Path

import harness

MAX_LENGTH = 8192


def processor_seconds() -> float:
    """Those of this process, and of its children that have ended."""
    usages = map(resource.getrusage, [resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN])
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def write_chats(path: Path, megabytes: int) -> None:
    """Chats of one to four exchanges, in sentences drawn from Python's own manual."""
    from pydoc_data.topics import topics

    sentences = re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split()))
    sentences = [sentence for sentence in sentences if len(sentence) < 400]
    draw = random.Random(0)

    def message(role: str, most: int) -> dict[str, str]:
        said = draw.choices(sentences, k=draw.randint(1, most))
        return {"role": role, "content": f"{' '.join(said)} ({draw.randrange(10**6)})"}

    with path.open("w") as file:
        written = 0
        while written < megabytes * 10**6:
            turns = [("user", 3), ("assistant", 8)] * draw.randint(1, 4)
            messages = list(itertools.starmap(message, turns))
            written += file.write(json.dumps({"messages": messages}) + "\n")


def peer(model: str, chats: Path) -> None:
    """Prepares the chats as TRL does, and prints what that took."""
    import datasets
    import transformers

    datasets.disable_progress_bars()
    start, before = time.perf_counter(), processor_seconds()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def tokenise(batch: dict[str, list[object]]) -> dict[str, object]:
        ids = tokenizer.apply_chat_template(batch["messages"], return_dict=True)["input_ids"]
        return {"input_ids": ids, "length": list(map(len, ids))}

    cache = str(chats.parent / "datasets")
    rows = datasets.load_dataset("json", data_files=str(chats), split="train", cache_dir=cache)
    cores = len(os.sched_getaffinity(0))
    rows = rows.map(tokenise, batched=True, num_proc=cores, remove_columns=["messages"])
    took = [time.perf_counter() - start, processor_seconds() - before]
    print(json.dumps([*took, sum(rows["length"])]))


def report(what: str, megabytes: int, wall: float, processor: float, peak: float) -> None:
    figures = f"{wall:.1f} | {processor:.1f} | {megabytes / wall:.1f} | {peak * 1024:.0f}"
    print(f"| {what} | {megabytes} | {figures} |", flush=True)


def ours(what: str, megabytes: int, command: list[str]) -> int:
    """Runs rpipe, reports on it, and gives its count of tokens."""
    start, before = time.perf_counter(), processor_seconds()
    output, peak = harness.run(command)
    report(what, megabytes, time.perf_counter() - start, processor_seconds() - before, peak)
    return int(re.findall(r"(\d+) tokens", output)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument(
        "--dir", type=Path, help="where the files go; by default a temporary folder"
    )
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    given = harness.arguments(parser)
    if given.peer:
        return peer(given.model, given.peer)

    # The hub's cache stays where it is when XDG_CACHE_HOME moves.
    caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    os.environ.setdefault("HF_HOME", str(caches / "huggingface"))
    print("| | MB | Wall, s | CPU, s | MB/s | Peak memory, MiB |\n|---|---|---|---|---|---|")
    for index, megabytes in enumerate(given.megabytes):
        with tempfile.TemporaryDirectory(dir=given.dir) as name:
            folder = Path(name).absolute()
            chats, recipe = folder / "chats.jsonl", folder / "recipe.toml"
            write_chats(chats, megabytes)
            data = f'data = {{ train = "chats.jsonl", max_length = {MAX_LENGTH} }}'
            recipe.write_text(f"model.path = {json.dumps(given.model)}\n{data}\n")
            os.environ["XDG_CACHE_HOME"] = str(folder)
            command = [str(given.rpipe), "data", str(recipe)]
            tokens = ours("rpipe", megabytes, command)
            ours("rpipe, cached", megabytes, command)
            if index > 0:
                continue
            arguments = [f"--peer={chats}", f"--model={given.model}", f"--rpipe={given.rpipe}"]
            output, peak = harness.run([sys.executable, __file__, *arguments])
            wall, processor, its_tokens = json.loads(output.splitlines()[-1])
            report("datasets + transformers", megabytes, wall, processor, peak)
            if its_tokens != tokens:
                sys.exit(f"rpipe made {tokens} tokens, and transformers {its_tokens}")
    return None


if __name__ == "__main__":
    main()
