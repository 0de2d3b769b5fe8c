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
    """Our module for a library, which imports the library."""
    return importlib.import_module(f"{__name__}.{library}")


def imported() -> list[str]:
    return [*filter(sys.modules.get, NAMES)]


def may_have_drawn(library: str) -> bool:
    """Since it was imported. Other libraries import some of these, and never draw from them."""
    return bool(getattr(of(library), "has_drawn", lambda: True)())


def defaults(start_cuda: bool = True) -> list[Local]:
    """The default generators of the libraries that are imported, for the CPU and for devices.

    torch starts CUDA only when it is first used, and until then has no generator for it.
    """
    return [local for name in imported() for local in of(name).defaults(start_cuda)]


def default_states() -> list[bytes]:
    """They change with any draw. Only libraries that a job with torch always has count."""
    generators = [it for name in ("torch", "numpy", "random") for it in of(name).defaults(False)]
    return [it.encode(it.get()) for it in generators if not it.is_incidental]


def adapt(generator: Any) -> Local:
    library = library_of(generator)
    local: Local | None = of(library).adapt(generator) if library else None
    if local is None:
        raise TypeError(
            f"expected a generator of torch, Paddle, NumPy or random, not {type(generator).__name__}"
        )
    return local


def portable(generator: Any) -> Any:
    """What to pickle in its place."""
    is_torch = library_of(generator) == "torch" and of("torch").adapt(generator)
    return of("torch").Portable(generator) if is_torch and get_spawning_popen() else generator


def reseedable(generator: Any) -> Local:
    """A private generator, or a function that seeds one."""
    return Seeder(generator) if callable(generator) else adapt(generator)


def to_reseed(given: Any) -> list[Any]:
    """Checks a `reseed` argument. What was given is kept, since it can be pickled with its owner."""
    listed = list(given) if isinstance(given, list | tuple) else [given]
    for generator in listed:
        reseedable(generator)
    return listed
