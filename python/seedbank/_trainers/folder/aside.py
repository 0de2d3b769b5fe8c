"""Keeping a checkpoint that a trainer would delete, although its job has passed over it."""

from __future__ import annotations

import re
from pathlib import Path

from seedbank._base.log import tell
from seedbank._trainers.folder import files

_FOLDER = "_seedbank-aside"


def set_aside(path: Path, step: int) -> None:
    """Moves it out of the trainer's way. Of all such, the latest and the furthest are kept."""
    home = path.with_name(_FOLDER)
    names = (re.fullmatch(r"(\d+)-step-(\d+)", it.name) for it in home.glob("*"))
    earlier = {home / it[0]: (int(it[2]), int(it[1])) for it in names if it}
    number = 1 + max((it for _, it in earlier.values()), default=0)
    (place := home / f"{number}-step-{step}").mkdir(parents=True)
    path.rename(place / path.name)
    files.sync(place, home, path.parent)
    tell(
        f"{path} is damaged or an earlier job's, so it is moved to {place}. Of all that go there, "
        "the latest and the furthest are kept"
    )
    # A kill may have left an empty one.
    kept = {it: order for it, order in earlier.items() if any(it.iterdir())} | {
        place: (step, number)
    }
    for it in earlier.keys() - {max(kept, key=kept.__getitem__)}:
        files.remove(it)
