"""Stops an ordinary scope that fills the shards of a `DTensor` alike.

On a GPU, torch moves each rank's generator on to its own shard. On a CPU it cannot, and it finds
that out anew in every random operation. We listen in on that, which costs other jobs nothing.
"""

import functools
import sys
from typing import Any

from seedbank._base.exactness import Exactness
from seedbank._local import swaps

DISPATCHER = "torch.distributed.tensor._dispatch"

_latest: list[Exactness] = []
"""Holds the `Exactness` of the `Streams` that opened a scope last."""


def listen(exactness: Exactness) -> None:
    """Starts the check. `Streams.scope` calls it once torch's `DTensor` dispatcher is imported."""
    _latest[:] = [exactness]
    _install()


@functools.cache
def _install() -> None:
    dispatcher: Any = sys.modules[DISPATCHER]
    stock: Any = getattr(dispatcher, "is_rng_supported_mesh", None)

    def is_supported(mesh: Any) -> Any:
        if not (answer := stock(mesh)) and swaps.is_any_open():
            tensor = next(iter(sys._getframe(1).f_locals.get("args", ())), None)
            placements = zip(getattr(tensor, "placements", ()), mesh.shape)
            if any(ranks > 1 and hasattr(it, "dim") for it, ranks in placements):
                _latest[0].breach(
                    f"on a {mesh.device_type} mesh, ranks that fill a sharded DTensor in the same "
                    "scope all draw the same shard; use portable_scope in place of scope"
                )
        return answer

    dispatcher.is_rng_supported_mesh = is_supported
