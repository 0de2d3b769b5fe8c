"""Changing what the objects of another library do."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from seedbank.errors import SeedbankError


@contextlib.contextmanager
def overridden(target: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes within the block. They go on the instance, to come before any subclass's.

    It raises `SeedbankError` if the target lacks one of them.
    """
    for name in attributes:
        _require(target, name)
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def wrapped(target: Any, **wrappers: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Overrides methods within the block. Each wrapper's first argument is the stock method."""
    return overridden(target, **{name: _Wrapper(it, target, name) for name, it in wrappers.items()})


def with_keyword(
    target: Any, method: str, name: str, value: object
) -> contextlib.AbstractContextManager[None]:
    """Gives every call of a method that keyword within the block, if there is one that takes it."""
    found = getattr(target, method, None)
    if not found or name not in inspect.signature(found).parameters:
        return contextlib.nullcontext()

    def call(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return stock(*arguments, **keywords | {name: value})

    return wrapped(target, **{method: call})


def bypassed(what: str) -> SeedbankError:
    """Returns the error to raise when a changed library or a subclass has gone round seedbank."""
    return SeedbankError(
        f"{what} without seedbank's part in it, so the job would not be exact; a subclass, a plugin "
        "or this version of the library has changed the training loop"
    )


def require_mixin_first(subclass: type, mixin: type, stock: type) -> None:
    """Raises `TypeError` if the mixin comes after the stock class among the bases.

    There it would do nothing, and say nothing of it.
    """
    if stock in subclass.__mro__[: subclass.__mro__.index(mixin)]:
        raise TypeError(f"{mixin.__name__} must come first among the bases of {subclass.__name__}")


class _Wrapper:
    """Calls a wrapper with the stock method as its first argument."""

    def __init__(self, wrapper: Callable[..., Any], target: Any, name: str) -> None:
        # Whoever inspects the method then finds the stock one.
        self.__wrapped__ = _require(target, name)
        self._call = functools.partial(wrapper, self.__wrapped__)
        self._place = target, name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the stock method, so that a copy of the target gets its own."""
        return getattr, self._place


def _require(target: Any, name: str) -> Any:
    if not hasattr(target, name):
        package = type(target).__module__.partition(".")[0]
        raise SeedbankError(
            f"seedbank relies on {type(target).__name__}.{name}, which this version of {package} "
            "does not have; upgrade seedbank, or install a version that its manual lists"
        )
    return getattr(target, name)
