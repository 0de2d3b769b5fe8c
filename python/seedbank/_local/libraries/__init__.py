"""The generators that other libraries hold inside this process.

Each library has a module here, which is imported only once the library itself has been.
"""

import functools
import importlib
import random as _always_imported  # noqa: F401
import sys
from multiprocessing.context import get_spawning_popen
from types import ModuleType
from typing import Any

from seedbank._base.packages import NAMES, library_of
from seedbank._local.libraries.local import Local, Seeder

__all__ = ["Local"]

GPU_LIBRARIES = ("torch.cuda", "paddle.gpu")


@functools.cache
def of(library: str) -> ModuleType:
    """Returns our module for a library, which imports the library."""
    return importlib.import_module(f"{__name__}.{library}")


def imported() -> list[str]:
    """Returns the names of the known libraries that this process has imported."""
    return [*filter(sys.modules.get, NAMES)]


def may_have_drawn(library: str) -> bool:
    """Returns whether a library's default generator may have drawn since it was imported.

    Other libraries import some of these, and never draw from them.
    """
    return bool(getattr(of(library), "has_drawn", lambda: True)())


def defaults(start_cuda: bool = True) -> list[Local]:
    """Returns the default generators of the imported libraries, for the CPU and for devices.

    torch starts CUDA only when it is first used, and until then has no generator for it.
    """
    return [local for name in imported() for local in of(name).defaults(start_cuda)]


def default_states() -> list[bytes]:
    """Returns the encoded states of the default generators, which change with any draw.

    Only the libraries that a job with torch always has are included.
    """
    generators = [it for name in ("torch", "numpy", "random") for it in of(name).defaults(False)]
    return [it.encode(it.get()) for it in generators if not it.is_incidental]


def adapt(generator: Any) -> Local:
    """Wraps a user's generator in a `Local`, or raises `TypeError` if its kind is unknown."""
    library = library_of(generator)
    local: Local | None = of(library).adapt(generator) if library else None
    if local is None:
        raise TypeError(
            f"expected a generator of torch, Paddle, NumPy or random, not {type(generator).__name__}"
        )
    return local


def portable(generator: Any) -> Any:
    """Returns what to pickle in a generator's place, so that a spawned process can load it."""
    is_torch = library_of(generator) == "torch" and of("torch").adapt(generator)
    return of("torch").Portable(generator) if is_torch and get_spawning_popen() else generator


def reseedable(generator: Any) -> Local:
    """Wraps a private generator, or a function that seeds one, in a `Local`."""
    return Seeder(generator) if callable(generator) else adapt(generator)


def to_reseed(given: Any) -> list[Any]:
    """Checks a `reseed` argument, and returns it as a list.

    The items are not wrapped, since they can then be pickled with their owner.
    """
    listed = list(given) if isinstance(given, list | tuple) else [given]
    for generator in listed:
        reseedable(generator)
    return listed
