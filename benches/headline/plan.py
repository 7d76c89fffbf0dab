"""Plans the recipes beside this file for one 4090, and prints the figures in docs/large-jobs.md."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
# A job is compute-bound once its workers compute for this share of the time.
BUSY = 0.9


def plan(binary: Path, recipe: Path, rows: int) -> Any:
    flags = ["--json", "--machine=1x4090", f"--set=train.batch_size={rows}"]
    return json.loads(
        subprocess.check_output([binary, "plan", recipe, *flags], stderr=subprocess.DEVNULL)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rpipe", type=Path, default=HERE.parent.parent / "target/release/rpipe")
    binary = parser.parse_args().rpipe
    sizes = ["vram_bytes", "ram_bytes", "nvme_bytes", "step_write_bytes", "checkpoint_bytes"]
    for recipe in sorted(HERE.glob("*.toml")):
        first = last = plan(binary, recipe, rows := 1)
        while last["time_shares"]["compute"] < BUSY and rows < 4096:
            last = plan(binary, recipe, rows := 2 * rows)
        cells = [f"{first[key] / 2**30:,.1f}" for key in sizes]
        bound = f"{rows}, at {last['step_seconds']:,.0f} s" if rows < 4096 else "never"
        print(f"| {recipe.stem} | {' | '.join(cells)} | {first['step_seconds']:,.0f} s | {bound} |")


if __name__ == "__main__":
    main()
