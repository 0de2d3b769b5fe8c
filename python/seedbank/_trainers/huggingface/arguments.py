"""The training arguments that have other values in our steps than the user gave them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from seedbank._trainers.overriding import overridden
from seedbank._trainers.plan import Plan
from seedbank._trainers.resume import Resume
from seedbank.errors import InvalidArgumentError


class Arguments:
    """Changes a trainer's arguments for one `train`, and shows callbacks and checkpoints the user's."""

    def __init__(self, args: Any, resume: Resume | None) -> None:
        self.accumulation: int = args.gradient_accumulation_steps
        self._args = args
        self._given = {
            "gradient_accumulation_steps": self.accumulation,
            "ignore_data_skip": args.ignore_data_skip,
        }
        self._drop_last_given = args.dataloader_drop_last
        self._drop_last = _drop_last_for(args.dataloader_drop_last, resume)
        self._is_changed = False

    def held(self) -> contextlib.AbstractContextManager[None]:
        """Goes around the whole training, after which all are as they were."""
        return overridden(self._args, **self._given, dataloader_drop_last=self._drop_last)

    def follow(self, plan: Plan | None) -> None:
        """Has the stock loop accumulate one rank's passes. Our loader finds its place at no cost."""
        self._is_changed = bool(plan)
        if plan:
            self._args.gradient_accumulation_steps, self._args.ignore_data_skip = plan.passes, False

    @contextlib.contextmanager
    def as_given(self) -> Iterator[None]:
        with overridden(self._args, **self._given if self._is_changed else {}):
            yield
            if (
                self._is_changed
                and (now := self._args.gradient_accumulation_steps) != self.accumulation
            ):
                raise InvalidArgumentError(
                    f"a callback changed gradient_accumulation_steps from {self.accumulation} to "
                    f"{now}, and a step's slots cannot change during training; call train again "
                    "for each size"
                )

    def state_dict(self) -> dict[str, Any]:
        return {"drop_last_given": self._drop_last_given}


def _drop_last_for(given: bool, resume: Resume | None) -> bool:
    """Takes the checkpoint's, since a library may derive it from the ranks. The user's change counts."""
    if not (resume and resume.saved) or resume.is_branch:
        return given
    used = resume.saved.setting("dataloader_drop_last")
    is_unchanged = resume.verifier.is_resized or resume.saved.loop.get("drop_last_given") == given
    return used == "True" if used and is_unchanged else given
