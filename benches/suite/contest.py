"""How rpipe and a peer take turns at a case, and the row of the table that comes of it."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benches.support import harness

HEADER = (
    "| Job | Input | rpipe | Peer | Ratio | Target | Peak GiB | Peer's settings |\n"
    "|---|---|---|---|---|---|---|---|"
)
# In bf16, two implementations' losses differ by rounding alone up to about this share.
ROUNDING = 5e-3


@dataclass(frozen=True)
class Bench:
    rpipe: Path
    # Kept between runs.
    cache: Path
    # Empty, and one case's own.
    scratch: Path


@dataclass(frozen=True)
class Turn:
    # Each timed step's seconds for a token, or the seconds of a whole command.
    costs: list[float]
    peak_gib: float
    # What shows that both sides did the same work: a loss, or a count.
    result: float | None = None


@dataclass(frozen=True)
class Sides:
    ours: Callable[[], Turn]
    peer: Callable[[], Turn]
    peer_name: str
    # What a cost is the seconds of, if not of a whole command.
    unit: str | None = None
    tolerance: float = ROUNDING


@dataclass(frozen=True)
class Case:
    job: str
    size: str
    input: str
    prepare: Callable[[Bench], Sides]
    target: float | None = None
    # Whether rpipe must also take no more memory than the peer.
    is_leaner: bool = False
    # Whether the sides run at once, each on half of the cores. Drift then hits both alike.
    is_simultaneous: bool = False

    def run(self, bench: Bench, turns: int) -> "Outcome":
        """The sides alternate, so that a slow spell of the machine hits both."""
        sides = self.prepare(bench)
        ours, theirs = [], []
        for turn in range(turns):
            own, peer = (
                at_once(sides, turn) if self.is_simultaneous else (sides.ours(), sides.peer())
            )
            ours.append(own)
            theirs.append(peer)
        return Outcome(self, sides, pooled(ours), pooled(theirs))


@dataclass(frozen=True)
class Outcome:
    case: Case
    sides: Sides
    ours: Turn
    theirs: Turn

    def ratio(self) -> float:
        return statistics.median(self.theirs.costs) / statistics.median(self.ours.costs)

    def speed(self, side: Turn) -> str:
        cost = statistics.median(side.costs)
        return f"{1 / cost:,.0f} {self.sides.unit}/s" if self.sides.unit else f"{cost:.2f} s"

    def row(self) -> str:
        cells = [
            self.case.job,
            self.case.input,
            self.speed(self.ours),
            self.speed(self.theirs),
            f"**{self.ratio():.2f}**",
            str(self.case.target or ""),
            f"{self.ours.peak_gib:.2f} and {self.theirs.peak_gib:.2f}",
            self.sides.peer_name,
        ]
        return f"| {' | '.join(cells)} |"

    def faults(self) -> list[str]:
        faults = []
        ours, theirs = self.ours.result, self.theirs.result
        if ours is not None and not abs((theirs or 0) / ours - 1) <= self.sides.tolerance:
            faults.append(f"rpipe's result is {ours}, and the peer's {theirs}")
        if self.case.target and self.ratio() < self.case.target:
            faults.append(f"TARGET MISSED: {self.ratio():.2f} times the peer's speed")
        if self.case.is_leaner and self.ours.peak_gib > self.theirs.peak_gib:
            faults.append("TARGET MISSED: more memory than the peer")
        return faults


def at_once(sides: Sides, turn: int) -> tuple[Turn, Turn]:
    """A turn of each side. They swap their halves of the cores for the next."""
    cores = sorted(os.sched_getaffinity(0), reverse=turn % 2 == 1)
    half = max(1, len(cores) // 2)

    def pinned(side: Callable[[], Turn], own_cores: list[int]) -> Turn:
        os.sched_setaffinity(0, own_cores)
        return side()

    with ThreadPoolExecutor(2) as pool:
        ours = pool.submit(pinned, sides.ours, cores[:half])
        theirs = pool.submit(pinned, sides.peer, cores[-half:])
        return ours.result(), theirs.result()


def pooled(turns: list[Turn]) -> Turn:
    costs = [cost for turn in turns for cost in turn.costs]
    return Turn(costs, max(turn.peak_gib for turn in turns), turns[0].result)


def whole_command(command: list[str], result: Callable[[str], float] | None = None) -> Turn:
    """Times a process from its start to its end. `result` reads its output."""
    start = time.perf_counter()
    output, peak = harness.run(command)
    seconds = time.perf_counter() - start
    return Turn([seconds], peak, result(output) if result else None)


def python(script: str, *arguments: object) -> list[str]:
    """The command that runs a script of benches/peers."""
    return [sys.executable, str(harness.ROOT / "benches/peers" / script), *map(str, arguments)]


def cpu_info() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    return {key.strip(): value.strip() for key, _, value in (it.partition(":") for it in lines)}


def instructions() -> list[str]:
    flags = cpu_info().get("flags", "").split()
    return [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in flags]


def has_fast_bf16() -> bool:
    """Whether this is a processor on which rpipe is fastest in bf16, and has targets for that."""
    return "avx512_bf16" in instructions() and "amx_bf16" not in instructions()


def has_vnni() -> bool:
    """Whether it has AVX512-VNNI and no AMX, for which INT8 has a target beside PyTorch."""
    return "avx512_vnni" in cpu_info().get("flags", "").split() and "amx_bf16" not in instructions()


def processor() -> str:
    info = cpu_info()
    model = f"{info.get('model name')}, family {info.get('cpu family')}"
    return f"{model}; {len(os.sched_getaffinity(0))} cores; {', '.join(instructions())}"
