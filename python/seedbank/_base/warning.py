"""Warning the user."""

import os
import sys
import warnings
from pathlib import Path

from seedbank.errors import SeedbankWarning

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def warn(message: str) -> None:
    """Issues a `SeedbankWarning` that points at the first caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SeedbankWarning, stacklevel=level)
