"""Times rpipe beside the fastest peer, on a small and a large input for each job, in one table.

    pip install torch transformers peft trl datasets accelerate bitsandbytes
    cargo build --release --features burn --bins --examples
    python benches/compare.py [JOB ...] [--size small|large]

It fails if a target is missed, or if the two sides' results differ. benches/README.md has the
method and every figure.
"""

import argparse
import sys
import tempfile
from pathlib import Path

# Run by its path, a script has only its own folder to import from.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benches.suite import commands, generation, library, objectives, training
from benches.suite.contest import HEADER, Bench, processor
from benches.support import harness

CASES = [*training.CASES, *objectives.CASES, *generation.CASES, *commands.CASES, *library.CASES]
JOBS = list(dict.fromkeys(case.job for case in CASES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--size", choices=["small", "large"], help="by default, both")
    parser.add_argument("--turns", type=int, default=2, help="that each side takes")
    parser.add_argument(
        "--dir",
        type=Path,
        default=harness.ROOT / "target/bench",
        help="keeps the generated models, and each peer's fastest settings",
    )
    given = harness.arguments(parser)
    if unknown := set(given.jobs) - set(JOBS):
        parser.error(f"there is no job {', '.join(unknown)}: choose from {', '.join(JOBS)}")
    given.dir.mkdir(parents=True, exist_ok=True)

    print(f"{processor()}\n\n{HEADER}", flush=True)
    faults = []
    for case in CASES:
        if case.job not in (given.jobs or JOBS) or given.size not in (None, case.size):
            continue
        with tempfile.TemporaryDirectory(dir=given.dir) as scratch:
            bench = Bench(given.rpipe.absolute(), given.dir.absolute(), Path(scratch).absolute())
            outcome = case.run(bench, given.turns)
        print(outcome.row(), flush=True)
        faults += [f"{case.job}, {case.size}: {fault}" for fault in outcome.faults()]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
