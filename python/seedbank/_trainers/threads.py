"""The number of CPU threads, which changes the rounding on a CPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from seedbank._base import world


@contextlib.contextmanager
def agreed_threads(device: Any, saved: int | None) -> Iterator[None]:
    """Gives every rank the checkpoint's number of threads within the block, or else rank 0's."""
    own = torch.get_num_threads()
    wanted = world.broadcast(saved or own)
    with contextlib.ExitStack() as stack:
        if device.type == "cpu" and wanted != own:
            torch.set_num_threads(wanted)
            stack.callback(torch.set_num_threads, own)
        yield
