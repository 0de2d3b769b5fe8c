"""What the code of a class says about its objects: whose they are, and what their attributes are for."""

from __future__ import annotations

import dis
import functools
import inspect
import signal
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

LIGHTNING = frozenset({"lightning", "pytorch_lightning", "lightning_fabric"})
TRAINERS = LIGHTNING | {"transformers", "accelerate", "seedbank"}
"""These packages make up the trainers, which save what they need of their own."""

_PLAIN_BASES = "builtins", "abc", "typing", "types", "argparse"
_WAYS_TO_STOP = {"should_training_stop", "should_epoch_stop", "should_stop", "should_save"}
_WAYS_TO_STOP |= {"save_checkpoint", "exit", "_exit", "kill", "raise_signal", "SystemExit"}


F = TypeVar("F", bound=Callable[..., Any])


def _cached(function: F) -> F:
    """Is `functools.cache`, which by its own type would take no class as an argument."""
    return cast(F, functools.cache(function))


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


@_cached
def is_installed(kind: type) -> bool:
    """Whether a library defines the class, and not the user's own project."""
    package = package_of(kind)
    if package in TRAINERS or package == "torch" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return "site-packages" in file or "dist-packages" in file


@_cached
def is_users(kind: type) -> bool:
    """Whether all of a class is the user's, so that no library relies on its attributes."""
    is_namespace = kind.__name__ in ("SimpleNamespace", "Namespace")
    bases = [it for it in kind.__mro__ if it.__module__ not in _PLAIN_BASES]
    return bool(bases or is_namespace) and not any(map(is_installed, bases))


@_cached
def trainers_attributes(kind: type, packages: frozenset[str] | None = TRAINERS) -> frozenset[str]:
    """Names the attributes that the class's bases from `packages` set. None means any library."""
    bases = (it for it in kind.__mro__ if _is_from(it, packages))
    return frozenset().union(*map(_stored_by, bases))


@_cached
def has_own_code(kind: type, packages: frozenset[str] | None = TRAINERS) -> bool:
    """Whether any method of the class comes from elsewhere than `packages`."""
    return any(not _is_from(it, packages) and any(_code_of(it)) for it in kind.__mro__)


def is_trainers(function: Any) -> bool:
    """Whether a function is from one of the trainers' libraries."""
    return str(getattr(function, "__module__", None)).partition(".")[0] in TRAINERS


def overrides(kind: type, method: str) -> bool:
    """Whether the class has this method from elsewhere than the trainers' libraries."""
    owner = next((it for it in kind.__mro__ if method in vars(it)), object)
    return not _is_from(owner, TRAINERS)


@_cached
def names_near_a_stop(kind: type) -> frozenset[str]:
    """Names all that is used by a method that can stop the job or ask for a save."""
    used: dict[str, set[str]] = {}
    for base in (it for it in kind.__mro__ if not _is_from(it, TRAINERS | {"torch"})):
        for method, code in _code_of(base):
            used.setdefault(method, set()).update(code.co_names)
    found: set[str] = set()
    for method in used:
        reached, waiting = set(), {method}
        while waiting:
            reached.add(name := waiting.pop())
            waiting |= used.get(name, set()) - reached
        if reached & _WAYS_TO_STOP:
            found |= reached
    return frozenset(found)


def stored_with(kind: type, name: str) -> set[str]:
    """Names the attributes that any method sets which also sets this one."""
    stored = (_stored_in(code) for base in kind.__mro__ for _, code in _code_of(base))
    return set().union(*(it for it in stored if name in it))


def names_set_on_a_signal() -> set[str]:
    """Names the attributes that the present signal handlers set, and the keys that they may set."""
    handlers = [signal.getsignal(it) for it in signal.valid_signals()]
    # Lightning puts several handlers into one.
    handlers += [it for outer in handlers for it in getattr(outer, "signal_handlers", ())]
    functions: list[Any] = [getattr(it, "func", it) for it in handlers]
    return _may_be_set_by(it for it in functions if not is_trainers(it))


def names_set_in(module: str) -> set[str]:
    """Names the attributes that a Python module's own functions set or may set."""
    functions = filter(inspect.isfunction, vars(sys.modules[module]).values())
    return _may_be_set_by(it for it in functions if it.__module__ == module)


def _may_be_set_by(functions: Iterable[Any]) -> set[str]:
    found: set[str] = set()
    for code in (it.__code__ for it in functions if hasattr(it, "__code__")):
        found |= _stored_in(code) | {it for it in code.co_consts if isinstance(it, str)}
    return found


def _is_from(kind: type, packages: frozenset[str] | None) -> bool:
    if packages is None or kind.__module__ in _PLAIN_BASES[:1]:
        return is_installed(kind)
    return package_of(kind) in packages


@_cached
def _stored_by(kind: type) -> frozenset[str]:
    return frozenset().union(*(_stored_in(code) for _, code in _code_of(kind)))


@_cached
def _stored_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(it.argval for it in dis.get_instructions(code) if it.opname == "STORE_ATTR")


def _code_of(kind: type) -> Iterator[tuple[str, types.CodeType]]:
    """Yields the code of each method that the class itself defines, and of what is nested in it."""
    for name, member in vars(kind).items():
        accessors: Any = (member.fget, member.fset) if isinstance(member, property) else [member]
        functions = (getattr(it, "__func__", it) for it in accessors)
        unwrapped = (inspect.unwrap(it) for it in functions if inspect.isfunction(it))
        waiting = [it.__code__ for it in unwrapped if inspect.isfunction(it)]
        while waiting:
            yield name, (code := waiting.pop())
            waiting += (it for it in code.co_consts if isinstance(it, types.CodeType))
