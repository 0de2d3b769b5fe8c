"""The `seedbank` command."""

import signal
import sys

from seedbank import _native


def main() -> int:
    # Python's own handler would only note Ctrl-C, for when the command has returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.cli(["seedbank", *sys.argv[1:]])
