"""A private generator that has been added to a run's checkpoints."""

import gc
import io
import operator
import pickle
import sys
from typing import Any

from seedbank._local import libraries
from seedbank._local.libraries import Local
from seedbank.errors import CheckpointError


class Registered:
    """Holds the generator, or with an `attribute`, its owner."""

    def __init__(self, name: str, held: Any, attribute: str | None, is_distinct: bool) -> None:
        self.is_distinct = is_distinct
        self._name = name
        self._held = held
        self._attribute = attribute
        self._homes: list[tuple[dict[Any, Any], Any]] = []
        self.local()

    def __getstate__(self) -> dict[str, Any]:
        """Pickles the generator by reference, so an owner in the same pickle shares the copy."""
        try:
            _TrialPickler(io.BytesIO()).dump(self._held)
            held = libraries.portable(self._held)
        except Exception:  # noqa: BLE001, since an object's own __reduce__ may raise anything
            # Most copies go to loader workers, which take no checkpoints.
            held = None
        return vars(self) | {"_held": held, "_homes": []}

    def local(self) -> Local:
        """Returns the generator's adapter. It raises `CheckpointError` if pickling left it out."""
        if self._held is None:
            raise CheckpointError(
                f"the generator {self._name!r} could not be pickled with the run, so this copy of "
                "the run cannot checkpoint or restore; join again here, and register it"
            )
        return libraries.adapt(self.generator())

    def generator(self) -> Any:
        """Returns the one that is in use now."""
        return operator.attrgetter(self._attribute)(self._held) if self._attribute else self._held

    def find_homes(self) -> None:
        """Notes the attributes and variables that hold the generator. This searches the heap."""
        for owner in gc.get_referrers(self._held) if self._attribute is None else ():
            if owner is not self and owner is not vars(self):
                home = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
                self._homes += [(home, key) for key, it in list(home.items()) if it is self._held]

    def staleness(self) -> str | None:
        """Returns a warning's text, only once, if the generator's owner has replaced it."""
        replaced = [key for home, key in self._homes if home.get(key, self._held) is not self._held]
        # The two references are this object's and the call's, so nobody draws from it any more.
        if not replaced or sys.getrefcount(self._held) > 2:
            return None
        self._homes = []
        return (
            f"the registered generator {self._name!r} has been replaced in {replaced[0]!r}, so the "
            "one in use is not saved or restored; register its owner, with attribute= naming the "
            "generator"
        )


class _TrialPickler(pickle.Pickler):
    """Stops at seedbank's objects, since an owner may hold the run, which leads back here."""

    def persistent_id(self, value: Any) -> str | None:
        return "ours" if type(value).__module__.startswith("seedbank.") else None
