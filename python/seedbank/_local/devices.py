"""Naming devices."""

from typing import Any

from seedbank import _native
from seedbank._local import libraries
from seedbank.errors import NotFoundError


def means_current(device: Any) -> bool:
    return str(device).lower() in ("-1", "cuda", "gpu", "cuda:-1", "gpu:-1")


def current_gpu() -> int | None:
    """Returns the index of the current GPU, or None if there is none.

    The frameworks are asked first, since one may have picked a GPU without telling the driver yet.
    """
    for local in libraries.defaults(start_cuda=False):
        if local.gpu is not None:
            return local.gpu
    return _native.current_gpu()


def resolve(device: Any) -> str:
    """Returns the server's name for a device, given as an index, a string or a `torch.device`."""
    if means_current(device):
        device = current_gpu()
        if device is None:
            raise NotFoundError("this machine has no GPU to be the current one; give an index")
    return f"cuda:{device.__index__()}" if hasattr(device, "__index__") else str(device)
