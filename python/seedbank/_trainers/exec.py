"""A job's side of `seedbank exec`, whose flags come in a variable. `src/cli/exec.rs` sets that."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pkgutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from seedbank._trainers.dry_run import DryRun
from seedbank._trainers.options import Options
from seedbank.errors import InvalidArgumentError

_finished: set[Path] = set()
"""It has the folders of the trainings that this process has finished under `--resume`."""


def note_start() -> None:
    """Tells the command that a trainer has started."""
    if notes := os.environ.get("SEEDBANK_EXEC_NOTES"):
        # The command may have been started on another host.
        with contextlib.suppress(OSError):
            Path(notes, "started").touch()


def with_flags(given: Options) -> Options:
    """Adds the command's flags to a trainer's options."""
    flags = _flags()
    found: dict[str, Any] = {}
    for field in dataclasses.fields(Options):
        if (flag := flags.get(field.name)) in (None, []):
            continue
        spelled = f"--{field.name.replace('_', '-')}"
        own, found[field.name] = getattr(given, field.name), _resolved(spelled, flag)
        if own is not field.default and own != found[field.name]:
            raise InvalidArgumentError(
                f"the script gives its Trainer {field.name}={own!r}, and the command has "
                f"{spelled} {flag}; leave out one of them"
            )
    return dataclasses.replace(given, **found)


def resumes() -> bool:
    """Returns whether a training that names no checkpoint is to take its folder's last."""
    return bool(_flags().get("resume")) and not DryRun.current()


@contextlib.contextmanager
def resuming_in(folders: Iterable[str | Path]) -> Iterator[None]:
    """Goes around such a training. A second one in its folders would take its last checkpoint."""
    own = {Path(it).resolve() for it in folders}
    if used := own & _finished:
        raise InvalidArgumentError(
            f"this process has already trained in {min(used)}, and --resume cannot tell the "
            "checkpoints of two trainings apart; give each a folder of its own, or leave out --resume"
        )
    yield
    _finished.update(own)


def _flags() -> dict[str, Any]:
    flags: dict[str, Any] = json.loads(os.environ.get("SEEDBANK_EXEC", "{}"))
    return flags


def _resolved(spelled: str, flag: Any) -> Any:
    """A text names an object, as `module:attribute`."""
    if isinstance(flag, list):
        return [_resolved(spelled, it) for it in flag]
    try:
        return pkgutil.resolve_name(flag) if isinstance(flag, str) else flag
    except (AttributeError, ImportError, ValueError) as error:
        raise InvalidArgumentError(f"{spelled} {flag} names nothing: {error}") from error
