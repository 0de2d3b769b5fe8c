"""The logged values that a checkpoint keeps, since a scheduler or a callback may monitor them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from seedbank._trainers.overriding import wrapped


class Metrics:
    """Saves the latest value of each metric, and the running sums of the epoch's."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results
        self._latest: dict[str, Any] = {}
        self._sums: dict[str, dict[str, Any]] = {}
        """It has those of the checkpoint that the resume has not yet added to."""

    def hooked(self) -> contextlib.AbstractContextManager[None]:
        return wrapped(self._results, update_metrics=self._update)

    def state_dict(self) -> dict[str, Any]:
        latest = self._trainer._logger_connector._callback_metrics.items()
        epochs = self._trainer.fit_loop.epoch_progress.total
        running = self._results.items() if epochs.processed < epochs.started else ()
        return {
            "metrics": {name: _plain(it) for name, it in latest if _is_number(it)},
            "sums": self._sums | {key: _sum_of(it) for key, it in running if _is_summed(it)},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._latest = {name: _tensor(it) for name, it in saved["metrics"].items()}
        self._sums = dict(saved.get("sums", {}))

    def begin_epochs(self) -> None:
        """Gives the latest values back, which the sanity check would have cleared."""
        self._trainer._logger_connector._callback_metrics.update(self._latest)
        self._latest = {}

    def end_epoch(self) -> None:
        """Gives the epoch's value of each metric that has not been logged since the resume."""
        sums, self._sums = self._sums, {}
        for it in sums.values():
            value = _tensor(it["value"]) / (_tensor(it["count"]) if it["count"] else 1)
            self._trainer._logger_connector._callback_metrics.update(
                dict.fromkeys(it["names"], value)
            )

    def _update(self, stock: Callable[..., None], key: str, *arguments: Any) -> None:
        if (saved := self._sums.pop(key, None)) and _is_summed(metric := self._results[key]):
            metric.value = _tensor(saved["value"]).to(metric.value.device)
            if saved["count"]:
                metric.cumulated_batch_size = _tensor(saved["count"]).to(metric.value.device)
        stock(key, *arguments)


def _is_number(value: Any) -> bool:
    return torch.is_tensor(value) and value.numel() == 1 and not value.is_complex()


def _is_summed(metric: Any) -> bool:
    return bool(metric.is_tensor and metric.meta.on_epoch and not metric.has_reset)


def _sum_of(metric: Any) -> dict[str, Any]:
    meta = metric.meta
    count = _plain(metric.cumulated_batch_size) if meta.is_mean_reduction else None
    return {
        "names": [meta.name, meta.forked_name(False)],
        "value": _plain(metric.value),
        "count": count,
    }


def _plain(number: Any) -> list[Any]:
    return [number.item(), str(number.dtype).removeprefix("torch.")]


def _tensor(saved: Any) -> Any:
    """Version 2 of our part has the tensors themselves."""
    return (
        saved if torch.is_tensor(saved) else torch.tensor(saved[0], dtype=getattr(torch, saved[1]))
    )
