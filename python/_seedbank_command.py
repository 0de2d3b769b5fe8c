"""The `seedbank` command. It stands beside the package, whose import of NumPy it would wait for."""

import importlib.machinery
import importlib.util
import os
import signal
import sys

_PACKAGE = os.path.join(os.path.dirname(__file__), "seedbank")


def main() -> int:
    # Python's own handler would only note Ctrl-C, for when the command has returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    spec = importlib.machinery.PathFinder.find_spec("seedbank._native", [_PACKAGE])
    assert spec and spec.loader
    spec.loader.exec_module(native := importlib.util.module_from_spec(spec))
    return int(native.cli(["seedbank", *sys.argv[1:]], os.path.join(_PACKAGE, "_site")))
