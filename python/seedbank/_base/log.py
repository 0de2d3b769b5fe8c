"""The few lines that a job's user should see although nothing is wrong."""

import logging
import sys

_log = logging.getLogger("seedbank")
if _log.level == logging.NOTSET:
    _log.setLevel(logging.INFO)


def tell(message: str) -> None:
    """Logs to the logger `seedbank`, or prints to stderr if the program has not set up logging."""
    if _log.hasHandlers():
        _log.info("%s", message)
    elif _log.isEnabledFor(logging.INFO):
        print(f"seedbank: {message}", file=sys.stderr, flush=True)
