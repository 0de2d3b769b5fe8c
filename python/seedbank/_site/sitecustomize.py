"""Has the stock trainers train through seedbank, and then runs the user's own `sitecustomize`."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys

from seedbank_imports import when_imported  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_FOLDER = os.path.dirname(__file__)


def _redirect(library: str, name: str, method: str, module: ModuleType) -> None:
    """Wraps a method of the stock class, which so reaches every subclass.

    Some tools read the source of its other methods, and those stay as they are.
    """
    # An older TRL makes its reference passes elsewhere.
    if not (stock := getattr(getattr(module, name, None), method, None)):
        return

    @functools.wraps(stock)
    def redirected(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        if not importlib.util.find_spec("seedbank"):
            raise ImportError(f"seedbank exec cannot make this job exact. {_lack()}")
        ours = importlib.import_module(f"seedbank.{library}")
        bound = functools.partial(stock, trainer)
        if isinstance(trainer, ours.TrainerMixin):
            return bound(*arguments, **keywords)
        return vars(ours)["_UNDER_EXEC"][method](trainer, bound, *arguments, **keywords)

    setattr(getattr(module, name), method, redirected)


def _note_nones(module: ModuleType) -> None:
    """Has Lightning's loggers remember which fields were None, to tell a made-up version by."""

    def assign(logger: Any, name: str, value: Any) -> None:
        if value is None:
            vars(logger).setdefault("_seedbank_once_none", set()).add(name)
        super(module.Logger, logger).__setattr__(name, value)

    module.Logger.__setattr__ = assign


def _lack() -> str:
    return f"{sys.executable} lacks the package seedbank; install it there"


def _install() -> None:
    entries = [
        ("transformers.trainer", "transformers", "Trainer", "train"),
        ("trl.trainer.dpo_trainer", "transformers", "DPOTrainer", "_precompute_ref_logps"),
        ("trl.trainer.kto_trainer", "transformers", "KTOTrainer", "_precompute_ref_logps"),
        ("lightning.pytorch.trainer.trainer", "lightning", "Trainer", "fit"),
        ("pytorch_lightning.trainer.trainer", "pytorch_lightning", "Trainer", "fit"),
    ]
    if "SEEDBANK_DRY_RUN" in os.environ:
        entries.append(("transformers.trainer", "transformers", "Trainer", "__init__"))
    for module, library, name, method in entries:
        when_imported(module, functools.partial(_redirect, library, name, method))
    for package in "lightning.pytorch", "pytorch_lightning":
        when_imported(f"{package}.loggers.logger", _note_nones)
    if not importlib.util.find_spec("seedbank"):
        try:
            with open(os.path.join(os.environ["SEEDBANK_EXEC_NOTES"], "lacking"), "w") as note:
                note.write(f"{_lack()}.\n")
        except (KeyError, OSError):
            # The command may have been started on another host. A trainer would still be stopped.
            pass


def _run_the_users() -> None:
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = ours


sys.path[:] = [it for it in sys.path if it != _FOLDER]
if __name__ == "sitecustomize":
    # Where one `exec` runs another, the innermost counts.
    if os.environ.get("SEEDBANK_EXEC_SITE") == _FOLDER:
        _install()
    _run_the_users()
