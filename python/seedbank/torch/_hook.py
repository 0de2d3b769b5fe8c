"""A hook on the user's module, which stays out of its copies."""

import functools
import logging
from collections.abc import Callable
from typing import Any


class Hook:
    def __init__(self, function: Callable[..., None], *first: Any) -> None:
        self._call = functools.partial(function, *first)

    def __call__(self, *arguments: Any) -> None:
        self._call(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy takes any arguments and does nothing, and it loads without seedbank."""
        return functools.partial, (logging.getLogger().log, logging.NOTSET)
