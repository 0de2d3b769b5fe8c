"""Making the stock Trainer's checkpoints hold all that a resume needs."""

from __future__ import annotations

import contextlib
import shutil
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from seedbank._base import world
from seedbank._trainers.folder.checkpoints import Checkpoints
from seedbank._trainers.huggingface import format
from seedbank._trainers.huggingface.library import transformers
from seedbank._trainers.job import Job
from seedbank._trainers.overriding import bypassed, overridden, with_keyword, wrapped
from seedbank._trainers.saved import Draft


def save(
    trainer: Any,
    job: Job,
    checkpoints: Checkpoints,
    output: Path,
    loop: dict[str, Any],
    stock: Callable[[], Any],
) -> Any:
    """Runs the stock save, and adds our part. One that `control` has not announced may be on some ranks only."""
    args, step = trainer.args, trainer.state.global_step
    folder, is_regular = output / f"checkpoint-{step}", trainer.control.should_save
    ours: list[Draft] = []

    def save_model(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        # Some models save their weights under converted names, which a resume does not convert back.
        with with_keyword(model, "save_pretrained", "save_original_format", False):
            stock(*arguments, **keywords)
        # Only now, since an optimizer may swap other weights in for saving.
        draft = job.state_dict(step, loop, is_regular=is_regular)
        ours.append(world.broadcast(draft) if args.save_on_each_node and is_regular else draft)

    def save_rng_state(stock: Callable[[str], None], path: str) -> None:
        stock(path)
        if is_regular:
            # That is each rank's last file, and the digests must wait for it.
            world.gather(None)

    def save_state(stock: Callable[[str], None], path: str) -> None:
        if not ours:
            raise bypassed("a checkpoint's model was saved")
        format.finish(folder, None if args.save_only_model else ours[0], stock)

    def sort_for_rotation(stock: Callable[..., list[str]], *_: Any, **__: Any) -> list[str]:
        # The stock order is by the folders' times, which a copy, a callback or a quick save upsets.
        by_step = map(Path, stock(str(output)))
        return [*map(str, sorted(by_step, key=lambda it: (it == folder, checkpoints.is_own(it))))]

    if args.should_save:
        checkpoints.make_way(folder)
        format.begin(folder)
    if is_regular:
        world.gather(None)
    try:
        with (
            wrapped(trainer, save_model=save_model, _save_rng_state=save_rng_state),
            wrapped(trainer.state, save_to_json=save_state),
            wrapped(transformers.trainer_utils, sort_checkpoints=sort_for_rotation),
            removing_through(checkpoints, transformers.trainer_utils),
        ):
            return stock()
    except Exception:
        if args.should_save:
            checkpoints.settle(folder)
        raise


@contextlib.contextmanager
def removing_through(checkpoints: Checkpoints, module: Any) -> Iterator[None]:
    """Gives the deletions in one of the library's modules to `checkpoints`."""

    def remove(path: str, *more: Any, **keywords: Any) -> None:
        if not format.Folders().is_named(Path(path).name):
            shutil.rmtree(path, *more, **keywords)
        else:
            with contextlib.suppress(OSError):
                checkpoints.remove(path)

    with overridden(module, shutil=types.SimpleNamespace(**vars(shutil) | {"rmtree": remove})):
        yield


def restore_callbacks(trainer: Any) -> None:
    """Gives them their states in place. The stock method makes new ones, with the old arguments."""
    by_name: dict[str, list[Any]] = {}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, transformers.trainer_callback.ExportableState):
            by_name.setdefault(type(callback).__name__, []).append(callback)
    saved = trainer.state.stateful_callbacks
    for name, callbacks in by_name.items():
        # The stock save looks each one up, also one that is new since the checkpoint.
        states = saved.setdefault(name, [it.state() for it in callbacks] if callbacks[1:] else {})
        # Of several of one class, each save appends the states to those of the saves before.
        latest = states[-len(callbacks) :] if isinstance(states, list) else [states]
        for callback, state in zip(callbacks, latest):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def has_stopped_early(trainer: Any) -> bool:
    """Whether early stopping has ended the job, which its last checkpoint does not say itself."""
    stoppers = _callbacks(trainer, transformers.EarlyStoppingCallback)
    return any(
        0 < it.early_stopping_patience_counter >= it.early_stopping_patience for it in stoppers
    )


def _callbacks(trainer: Any, kind: type) -> list[Any]:
    return [it for it in trainer.callback_handler.callbacks if isinstance(it, kind)]
