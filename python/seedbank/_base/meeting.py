"""How a job's members tell each other a value before they have a server."""

from __future__ import annotations

import base64
import itertools
import os
import pickle
from collections.abc import Callable
from typing import Any

from seedbank._base import world

Gather = Callable[[Any], list[Any]]
"""Returns every member's value, in order. Every member must call it."""

_rounds = itertools.count()


def gather_among(member: int, members: int) -> Gather | None:
    """Returns a way for these members to meet, or None if they have none."""
    if members == 1:
        return lambda value: [value]
    if world.membership() == (member, members):
        return world.gather
    place = [os.environ.get(it) for it in ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM")]
    has_master = any(map(os.environ.get, ("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS")))
    if has_master and place == [str(member), str(members)]:
        return lambda value: _through_paddles_store(member, members, value)
    return None


def _through_paddles_store(member: int, members: int, value: Any) -> list[Any]:
    """Uses the store that `init_parallel_env` does, which needs no process group and no device."""
    import paddle

    store, key = paddle.base.core.create_or_get_global_tcp_store(), f"seedbank/{next(_rounds)}"

    def put(name: str, it: Any) -> None:
        store.set(f"{key}/{name}", base64.b64encode(pickle.dumps(it)).decode())

    def get(name: str) -> Any:
        return pickle.loads(base64.b64decode(store.get(f"{key}/{name}")))

    if member > 0:
        put(str(member), value)
        values: list[Any] = get("all")
        put(f"{member}/done", None)
        return values
    put("all", values := [value, *(get(str(it)) for it in range(1, members))])
    # The store ends with member 0, which may be about to fail.
    for other in range(1, members):
        get(f"{other}/done")
    return values
