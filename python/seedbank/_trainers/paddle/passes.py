"""A step of a `paddle.Model`, as DataParallel would compute it with one rank for each slot."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from seedbank._base.exactness import Exactness
from seedbank._base.fingerprint import fingerprint
from seedbank._base.tree import Tree, share, subtrees_of
from seedbank._local import paddle_streams
from seedbank._local.scope import derive
from seedbank._local.tracker import Stream
from seedbank._streams import Streams, exactness_of
from seedbank._trainers.paddle import values
from seedbank._trainers.paddle.ranks import Ranks
from seedbank._trainers.paddle.state import Path, Snapshot, Walk, spell
from seedbank.errors import InvalidArgumentError

_LONGEST_NAME = 200


@dataclasses.dataclass
class Result:
    """Holds what one pass has to tell the other ranks."""

    samples: int
    losses: list[float]
    updates: list[tuple[Any, ...]]
    """It has the arguments for each metric's `update`."""
    used: list[int] = dataclasses.field(default_factory=list)
    """It numbers the trained parameters that have a gradient."""
    moved: dict[Path, Any] = dataclasses.field(default_factory=dict)


class _Noting:
    """Stands for a metric during a pass, so that all ranks can update it in the slots' order."""

    def __init__(self, metric: Any) -> None:
        self.compute = metric.compute
        self.arguments: tuple[Any, ...] = ()

    def update(self, *arguments: Any) -> None:
        self.arguments = arguments


class Passes:
    """Runs the passes through the model's own `train_batch` and `eval_batch`. All ranks call it."""

    def __init__(self, model: Any, streams: Streams, ranks: Ranks) -> None:
        self._model = model
        self._streams = streams
        self._exactness: Exactness = exactness_of(streams)
        self._ranks = ranks
        if model._adapter._amp_level != "O0" and model._scaler is None:
            # A pass would make it, and a rank may have none.
            model._scaler = paddle.amp.GradScaler(**model._adapter._amp_configs)
        for name, layer in model.network.named_sublayers(include_self=True):
            if isinstance(layer, paddle.DataParallel):
                raise InvalidArgumentError(
                    "ExactFit adds the gradients itself; give paddle.Model the network without "
                    "DataParallel"
                )
            if isinstance(layer, paddle.nn.SyncBatchNorm):
                self.breach(
                    f"{name} is a SyncBatchNorm, which normalizes over whichever slots run side by "
                    "side, so the weights depend on the number of ranks; a plain BatchNorm's do not"
                )
        for name, it in model.network.named_parameters():
            if it.is_dist() or getattr(it, "is_distributed", False):
                raise InvalidArgumentError(
                    f"{name} is split among the ranks, and ExactFit is for data parallelism; in your "
                    "own loop, use scopes and run.checkpoint"
                )

    def owners(self) -> dict[str, Any]:
        """Returns the objects that a pass may change."""
        listed = self._model._optimizer._parameter_list
        groups = (it["params"] if isinstance(it, dict) else [it] for it in listed)
        trained = [it for group in groups for it in group]
        return {"model": self._model.network, "loss": self._model._loss, "parameters": trained}

    def breach(self, problem: str) -> None:
        self._exactness.breach(problem, is_rank_zero=self._ranks.own == 0)

    def weights(self) -> str:
        """Returns a fingerprint of the parameters."""
        return fingerprint(list(Walk(self.owners()).parameters().values()))

    def probe(self, step: int, batch: list[Any]) -> None:
        """Runs a pass twice on each rank, and stops the job unless all give the same."""
        self._model.network.train()
        snapshot, weights, found = Snapshot(self.owners()), self.weights(), []
        for _ in range(2):
            result, gradients = self._train_pass(snapshot, step, 0, batch, audit=False)
            found.append(fingerprint([result.losses, gradients]))
        if any(self._ranks.gather(self.weights() != weights)):
            self.breach(
                "a pass changes a parameter that is trained, so the weights would depend on the "
                "number of ranks; change it in a callback"
            )
        elif len({it for both in self._ranks.gather(found) for it in both}) > 1:
            self.breach(
                "one batch gave other gradients the second time or on another rank, so the model "
                "has a generator that seedbank does not know, goes by the rank, or has a kernel "
                "that is nondeterministic; keep the generator on a layer, or on a GPU set "
                "FLAGS_cudnn_deterministic=1 and FLAGS_embedding_deterministic=1"
            )

    def train(
        self, step: int, slots: int, batches: Iterator[list[Any]]
    ) -> tuple[list[Result], float]:
        """Gives each parameter its mean gradient, and returns the slots' results and the norm."""
        ranks, own = self._ranks, []
        self._model.network.train()
        snapshot = Snapshot(self.owners())
        trained = _trained(snapshot)
        tree: Tree[Any] = Tree(paddle.Tensor.add_)
        for slot in share(slots, ranks.own, ranks.count):
            result, gradients = self._train_pass(snapshot, step, slot, next(batches))
            result.moved = result.moved if slot == 0 else {}
            own.append(result)
            tree.push(range(slot, slot + 1), gradients)
        results = [it for theirs in ranks.gather(own) for it in theirs]
        snapshot.walk.load(results[0].moved)

        held, whole = dict(tree.subtrees), Tree(paddle.Tensor.add_)
        for rank in range(ranks.count):
            for span in subtrees_of(share(slots, rank, ranks.count)):
                part = held.pop(span) if rank == ranks.own else _flat(trained, {})
                whole.push(span, ranks.send(part, rank))
        mean, start = whole.total() / slots, 0
        used = {number for it in results for number in it.used}
        for number, parameter in enumerate(trained):
            end = start + math.prod(parameter.shape)
            if number in used:
                gradient = mean[start:end].reshape(parameter.shape)
                parameter.grad = _as(gradient, parameter.dtype).clone()
            start = end
        return results, math.sqrt(paddle.dot(mean, mean))

    def update(self, step: int) -> None:
        optimizer, scaler = self._model._optimizer, getattr(self._model, "_scaler", None)
        with self._streams.scope("train/optimizer", step):
            if scaler and self._model._adapter._amp_level != "O0":
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
        optimizer.clear_grad(set_to_zero=False)

    def evaluate(self, step: int, count: int, batches: Iterator[list[Any]]) -> Iterator[Result]:
        """Yields the result of each batch of all ranks. Batch N is for rank N modulo their number."""
        ranks = self._ranks
        self._model.network.eval()
        for first in range(0, count, ranks.count):
            own, snapshot = [], Snapshot(self.owners())
            if (number := first + ranks.own) < count:
                own.append(self._pass(snapshot, ("eval/model", step, number), next(batches)))
                snapshot.rewind()
            yield from (it for theirs in ranks.gather(own) for it in theirs)

    def _train_pass(
        self, snapshot: Snapshot, step: int, slot: int, batch: list[Any], *, audit: bool = True
    ) -> tuple[Result, Any]:
        trained = _trained(snapshot)
        for parameter in trained:
            parameter.clear_gradient(False)
        result = self._pass(snapshot, ("train/model", step, slot), batch, False, audit=audit)
        gradients = {n: it.grad for n, it in enumerate(trained) if it.grad is not None}
        if any(it.is_selected_rows() for it in gradients.values()):
            raise InvalidArgumentError(
                "ExactFit cannot add sparse gradients; give the Embedding sparse=False"
            )
        flat, result.used = _flat(trained, gradients), list(gradients)
        for parameter in trained:
            parameter.clear_gradient(False)
        result.moved, made = snapshot.rewind()
        if made:
            raise InvalidArgumentError(
                f"{spell(made[0])} is made in a pass, so each rank would have its own; make it "
                "before fit"
            )
        return result, flat

    def _pass(
        self, snapshot: Snapshot, path: Path, batch: list[Any], *update: bool, audit: bool = True
    ) -> Result:
        """It trains if it is told whether to `update`, and otherwise evaluates."""
        model, noting = self._model, [_Noting(it) for it in self._model._metrics]
        run, inputs = model.train_batch if update else model.eval_batch, len(model._inputs)
        with (
            # The adapter would otherwise call the other ranks.
            _replaced(model._adapter, "_nranks", 1),
            _replaced(model, "_metrics", noting),
            self._keyed(snapshot.walk, path),
            self._streams.scope(*path, audit=audit),
        ):
            given = run(batch[:inputs], batch[inputs:], *update)
        losses = [] if not model._loss else given[0] if noting else given
        updates = [copy.deepcopy(it.arguments) for it in noting]
        return Result(batch[0].shape[0], [float(it.item()) for it in losses], updates)

    @contextlib.contextmanager
    def _keyed(self, walk: Walk, path: Path) -> Iterator[None]:
        """Gives the layers' generators, and those that Paddle keeps by name, states for one pass."""
        held = ((spell(at), values.as_generator(it)) for at, it in walk.plain.items())
        found = {name: Stream(it, it.get, it.set) for name, it in held if it and not it.only_spawns}
        found |= paddle_streams.streams((), lambda _: False)
        with contextlib.ExitStack() as stack:
            for name, it in found.items():
                purpose = "held/" + ascii(name)[1:-1][-_LONGEST_NAME:]
                stack.callback(it.set, it.get())
                it.set(it.local.derive(derive(self._streams.root_seed, purpose, *path)))
            yield


def _trained(snapshot: Snapshot) -> list[Any]:
    return [it for it in snapshot.walk.parameters().values() if not it.stop_gradient]


def _flat(trained: Sequence[Any], gradients: dict[int, Any]) -> Any:
    """Returns the gradients end to end, with zeros for those that are missing."""
    if not trained or any(not it.is_floating_point() for it in trained):
        raise InvalidArgumentError("ExactFit needs parameters to train, and only real ones")
    dtype = paddle.float64 if any(it.dtype == paddle.float64 for it in trained) else paddle.float32
    parts = [
        _as(gradients[n].detach().reshape([-1]), dtype)
        if n in gradients
        else paddle.zeros([math.prod(it.shape)], dtype)
        for n, it in enumerate(trained)
    ]
    return paddle.concat(parts)


def _as(tensor: Any, dtype: Any) -> Any:
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
