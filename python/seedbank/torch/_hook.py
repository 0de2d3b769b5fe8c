"""A hook on the user's module, which stays out of its copies."""

import functools
import logging
from collections.abc import Callable
from typing import Any


class Hook:
    """Calls a function with `first` before the hook's arguments. A copy of it does nothing."""

    def __init__(self, function: Callable[..., None], *first: Any) -> None:
        self._call = functools.partial(function, *first)

    def __call__(self, *arguments: Any) -> None:
        self._call(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a function that takes any arguments, does nothing and needs no seedbank."""
        return functools.partial, (logging.getLogger().log, logging.NOTSET)
