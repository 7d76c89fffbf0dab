"""The `rpipe` command."""

import signal
import sys

from . import _native


def main() -> None:
    # The command has its own handler, where it has anything to save.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.execute(["rpipe", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
