"""Progress on `sys.stderr`: a line that is rewritten in a terminal or a notebook, or else a log."""

import sys
import time

from ._types import Event, OnEvent

_REDRAW_SECONDS = 0.2
# The events that count up to a total, and what they count.
_WORK = {
    "download": "downloading",
    "digesting": "hashing the weights",
    "evaluating": "evaluating",
    "scoring_reference": "scoring the reference",
    "merging": "merging",
}


class Progress:
    """Shows each event unless it is hidden, and passes it on to `on_event`."""

    def __init__(self, is_shown: bool, on_event: OnEvent | None = None) -> None:
        self._is_shown = is_shown and sys.stderr is not None
        self._is_live = self._is_shown and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._on_event = on_event
        self._steps = 0
        self._width = 0
        self._drawn_at = 0.0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            print(file=sys.stderr)

    def __call__(self, event: Event) -> None:
        if self._is_shown:
            self._show(event)
        if self._on_event is not None:
            self._on_event(event)

    def _show(self, event: Event) -> None:
        match event["event"]:
            case "planned":
                self._steps = event["steps"]
                self._print(event["summary"])
            case "stepped":
                status = f"step {event['step']}/{self._steps}: {_headline(event, '')}"
                status += f", {event['tokens'] / event['seconds']:.0f} tokens/s"
                is_last = event["step"] == self._steps
                (self._redraw if self._is_live and not is_last else self._print)(status)
            case "evaluated":
                self._print(f"after step {event['step']}: held-out {_headline(event, 'eval_')}")
            case "best_chosen":
                self._print(f"step {event['step']} is the best, and becomes the result")
            case "saved":
                self._print(f"saved {event['checkpoint']}")
            case kind if kind in _WORK and self._is_live and event["total"]:
                self._redraw(f"{_WORK[kind]}: {event['done'] / event['total']:.0%}")

    def _redraw(self, status: str) -> None:
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            print(f"\r{status:{self._width or 1}}", end="", file=sys.stderr, flush=True)
            self._width = len(status)
            self._drawn_at = time.monotonic()

    def _print(self, line: str) -> None:
        print(f"\r{line:{self._width}}" if self._width else line, file=sys.stderr, flush=True)
        self._width = 0


def _headline(event: Event, prefix: str) -> str:
    name = "reward" if f"{prefix}reward" in event else "loss"
    figure = event[prefix + name]
    return f"{name} not finite" if figure is None else f"{name} {figure:.4f}"
