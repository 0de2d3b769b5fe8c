"""The `seedbank` command. It stands beside the package, whose import of NumPy it would wait for."""

import importlib.machinery
import importlib.util
import os
import signal
import sys
import threading
import time

_PACKAGE = os.path.join(os.path.dirname(__file__), "seedbank")


def main() -> int:
    # Python's own handler would only note Ctrl-C, for when the command has returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _run(sys.argv[1:])


def serve(parent: int) -> None:
    """Runs a job's own server in a child process, and exits when `parent` has gone."""

    def end_with_parent() -> None:
        # A pipe would be held open by the parent's forks, and PDEATHSIG follows a thread.
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    sys.exit(_run(["serve", *sys.argv[1:]]))


def _run(arguments: list[str]) -> int:
    spec = importlib.machinery.PathFinder.find_spec("seedbank._native", [_PACKAGE])
    assert spec and spec.loader
    spec.loader.exec_module(native := importlib.util.module_from_spec(spec))
    return int(native.cli(["seedbank", *arguments], os.path.join(_PACKAGE, "_site")))
