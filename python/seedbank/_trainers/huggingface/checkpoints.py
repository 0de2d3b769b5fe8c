"""Our file in a checkpoint's folder."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from seedbank._base.warning import warn
from seedbank._trainers.saved import WITHOUT_OUR_PART
from seedbank.errors import CheckpointError

_OURS = "seedbank.json"
_WRITTEN_LAST = "trainer_state.json"


def read(checkpoint: str) -> Any:
    file = Path(checkpoint, _OURS)
    try:
        return json.loads(file.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as cause:
        raise CheckpointError(f"{file} is damaged ({cause}); {WITHOUT_OUR_PART}") from None


def begin(folder: Path, saved: dict[str, Any]) -> None:
    """Ours goes first, into a folder that does not count as whole yet."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _WRITTEN_LAST).unlink(missing_ok=True)
    (folder / _OURS).write_text(json.dumps(saved))


def last_whole(output: Path) -> str | bool:
    """With no checkpoint at all it is True, so that the stock class reports that."""
    found = [it for it in output.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", it.name)]
    for folder in sorted(found, key=lambda it: -int(it.name.partition("-")[2])):
        with contextlib.suppress(OSError, ValueError):
            json.loads((folder / _WRITTEN_LAST).read_bytes())
            return str(folder)
    if found:
        warn(f"no checkpoint in {output} was saved whole, so training starts from the beginning")
    return not found
