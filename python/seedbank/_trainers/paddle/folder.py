"""A job's checkpoints and records on the disk. Only rank 0 uses them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from seedbank._base.log import tell
from seedbank.errors import CheckpointError

_FORMAT, _VERSION = "seedbank-paddle-checkpoint", 1
_NAME = re.compile(r"checkpoint-(\d+)\.npz")
_RECORDS = "_seedbank-records.jsonl"

Record = list[float]
"""It has a step's learning rate, the norm of its gradient, and the losses of its slots."""


class Folder:
    """Holds each checkpoint as one file that is whole or absent, and a line for each step."""

    def __init__(self, path: Path, keep: int | None) -> None:
        self._path = path
        self._keep = keep

    def save(self, checkpoint: dict[str, Any]) -> None:
        arrays: dict[str, Any] = {}

        def set_apart(array: Any) -> dict[str, str]:
            arrays[name := str(len(arrays))] = array
            return {"array": name}

        document = {"format": _FORMAT, "format_version": _VERSION, **checkpoint}
        text = json.dumps(document, default=set_apart).encode()
        with self._writing(f"checkpoint-{checkpoint['step']}.npz") as file:
            np.savez(file, json=np.frombuffer(text, np.uint8), **arrays)
        earlier = [file for step, file in self._checkpoints() if step <= checkpoint["step"]]
        for old in earlier[self._keep :] if self._keep else ():
            old.unlink(missing_ok=True)

    def last(self) -> dict[str, Any] | None:
        """Returns the last checkpoint that is intact, and raises if there are only damaged ones."""
        problem = None
        for _, file in self._checkpoints():
            try:
                document = _read(file)
            except (zipfile.BadZipFile, ValueError, KeyError, EOFError, RuntimeError) as cause:
                problem = f"{file} is not as it was saved: {cause}"
                tell(f"{problem}. The checkpoint before it is tried")
                continue
            if (document.get("format"), document.get("format_version")) != (_FORMAT, _VERSION):
                raise CheckpointError(f"{file} is of a newer format; upgrade seedbank")
            return document
        if problem:
            raise CheckpointError(f"{problem}. To start from the beginning, give another folder")
        return None

    def record(self, step: int, record: Record) -> None:
        # A line that a kill has cut short must not spoil the next.
        with (self._path / _RECORDS).open("a") as file:
            file.write("\n" + json.dumps([step, *record]))

    def records(self) -> dict[int, Record]:
        found: dict[int, Record] = {}
        with contextlib.suppress(FileNotFoundError), (self._path / _RECORDS).open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError):
                    step, *record = json.loads(line)
                    found[int(step)] = [float(it) for it in record]
        return found

    def forget_records(self, first: int) -> None:
        """Drops the records from that step on, since the job has left their history."""
        lines = [json.dumps([step, *it]) for step, it in self.records().items() if step < first]
        with self._writing(_RECORDS) as file:
            file.write("\n".join(lines).encode())

    def _checkpoints(self) -> list[tuple[int, Path]]:
        """Returns them with their steps, the last first."""
        named = ((_NAME.fullmatch(it.name), it) for it in self._path.iterdir())
        return sorted(((int(match[1]), it) for match, it in named if match), reverse=True)

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[IO[bytes]]:
        partial = self._path / "_seedbank-partial"
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path / name)
        finally:
            partial.unlink(missing_ok=True)
        folder = os.open(self._path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _read(file: Path) -> dict[str, Any]:
    with zipfile.ZipFile(file) as archive:

        def array(name: str) -> Any:
            with archive.open(f"{name}.npy") as entry:
                return np.lib.format.read_array(entry, allow_pickle=False)

        if damaged := archive.testzip():
            raise ValueError(f"the checksum of its entry {damaged} is wrong")
        text = array("json").tobytes()
        return dict(
            json.loads(
                text, object_hook=lambda it: array(it["array"]) if [*it] == ["array"] else it
            )
        )
