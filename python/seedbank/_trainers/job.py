"""One rank's part in one training: its steps, their scopes, their sum, and what a resume needs.

Every rank makes the same number of passes, since users' code may hold a collective call in each.
Where the slots do not divide, a rank makes a spare one.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from seedbank._base import checked, world
from seedbank._base.warning import warn
from seedbank._local.scope import Scope
from seedbank._trainers import loaders
from seedbank._trainers.plan import Plan, count_slots, slots_within
from seedbank._trainers.saved import Saved
from seedbank._trainers.seeds import RoundSeed
from seedbank._trainers.service import Service
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data.layout import Layout, check_resumable
from seedbank.torch._data.reader import Reader
from seedbank.torch._data.step import Pass, Position, Step
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule
from seedbank.torch._shards import fsdp_modules
from seedbank.torch._sum import models
from seedbank.torch._sum.fixed_sum import FixedSum
from seedbank.torch._watch.watch import Watch


@dataclasses.dataclass(frozen=True)
class Options:
    """What our trainers take beside the stock arguments."""

    global_batch_size: int | None
    fixed_sum: bool
    reseed: Any
    watch_every: int


class Job:
    watch: Watch
    """From `start` on."""

    def __init__(
        self,
        options: Options,
        folder: str,
        membership: tuple[int, int],
        *,
        seed: int | None,
        round: int,
        is_fresh: bool,
        saved: Any,
    ) -> None:
        """Every rank makes one. `saved` is from `save`, and a stock checkpoint has none."""
        self.member, self.members = membership
        self.saved = None if saved is None else Saved.of(saved)
        self.plan: Plan | None = None
        """None where the loader is the stock class's."""
        self.sum: FixedSum | None = None
        self.position = Position()
        """Where the epoch that is being read was taken up."""
        self.has_updated = False
        self._options = options
        self._schedule = Schedule.of(options.watch_every)
        self._layout: dict[str, Any] | None = None
        self._threads: int | None = None
        self._said: set[str] = set()
        self._open = contextlib.ExitStack()
        self._has_started = False
        self.seed = self._settle_seed(seed, round)
        self.service = Service(folder, self.seed.value, membership, is_fresh)

    def say(self, caveat: str) -> None:
        """Once, and on one rank."""
        if self.member == 0 and caveat not in self._said:
            self._said.add(caveat)
            warn(caveat)

    def say_checkpoint_is_stock(self) -> None:
        self.say(
            "the checkpoint was not saved by seedbank's Trainer. Training resumes at its step, but "
            "the order and the draws may change, so this epoch may repeat some samples and miss "
            "others, and the global batch cannot be checked. Later checkpoints resume exactly"
        )

    def lay_out(
        self,
        loader: Any,
        accumulation: int,
        *,
        why_not_ours: str | None = None,
        data_seed: int | None = None,
        limit: float = 1.0,
        is_sharded: bool = False,
    ) -> Plan | None:
        """Takes over the trainer's loader if it can. `limit` is as for `slots_within`."""
        self.plan, total = None, self._options.global_batch_size
        if reason := why_not_ours or loaders.why_not_readable(loader):
            if total is not None:
                raise InvalidArgumentError(f"global_batch_size cannot be kept, since {reason}")
            self.say(
                f"{reason}. So the model's draws are keyed, but the order, the data's draws and the "
                "gradient sum are the stock Trainer's, and a resume may not give the same weights"
            )
            return None
        source = loaders.source_of(loader, self._options.reseed)
        slots = self.members * accumulation
        slots = slots if total is None else count_slots(total, source.batch_size)
        layout = Layout(
            slots,
            self.member,
            self.members,
            is_lockstep=True,
            limit=slots_within(limit, slots, accumulation, source.count_slots()),
            is_dealt_round=is_sharded and self._options.fixed_sum,
        )
        seed = self.seed.replaced_by(data_seed)
        reader = Reader(source, seed, layout, loaders.worker_options(loader))
        reader.check_ranks_agree()
        self._layout, before = reader.describe(), self._layout
        if self.saved and self.saved.layout and not self.has_updated and self._layout != before:
            check_resumable(self.saved.layout, self._layout, warns=self.member == 0)
        self.plan = Plan(reader, accumulation)
        return self.plan

    def start(
        self, model: Any, device: Any, why_not_summed: str | None, settings: Mapping[str, object]
    ) -> None:
        """Just before the first step, with the model as it is wrapped for training.

        A diff lists those of `settings` in which two jobs differ.
        """
        self.sum = None
        if self.plan and self._options.fixed_sum:
            reason = why_not_summed or models.why_not_summable(model) or self._why_misdealt(model)
            if reason:
                self.say(
                    f"{reason}. So the samples and the draws are the same on any number of ranks, "
                    "but the weights only to rounding; fixed_sum=False accepts that"
                )
            else:
                # Without a global batch, the user has asked for these passes on these ranks.
                is_for_any_ranks = self._options.global_batch_size is not None
                self.sum = FixedSum(model, compares_passes=is_for_any_ranks)
        caveat = models.sync_batch_norm_caveat(model)
        if not self.sum:
            self._require_even_slots()
            caveat = caveat or models.running_statistics_caveat(model)
        if caveat:
            self.say(caveat)
        self._start_watching(model, device, settings)
        if not self._has_started:
            self._has_started = True
            self._check_threads(device)
            if self.saved:
                self.service.restore(self.saved.checkpoint)

    def read(self, position: Position) -> Iterator[Step]:
        """What is left of the epoch."""
        assert self.plan
        self.position = position
        return self.plan.reader.read(position, self._scope, self.watch.schedule)

    def stock_step(self, number: int, passes: int) -> Step:
        """Where the loader is not ours, only the scopes are."""
        own = range(self.member * passes, (self.member + 1) * passes)
        return Step(
            number=number,
            epoch=0,
            slots=self.members * passes,
            batches={},
            passes=[Pass(slot) for slot in own],
            loader="train",
            scopes=self._scope,
        )

    def enter(self, scope: Scope) -> None:
        """Leaves the scope that is open for another. A trainer's hooks cannot hold a `with`."""
        self.leave()
        self._open.enter_context(scope)

    def enter_model(self, step: Step, current: Pass, batch: Any) -> None:
        """As `enter`, for the forward and backward pass, which is recorded."""
        self.leave()
        self.watch.at(step.number, None if current.is_spare else current.slot)
        is_recorded = self.watch.is_recording and not current.is_spare
        if is_recorded and (contents := current.contents if self.plan else Contents(batch)):
            self.watch.data(current.slot, contents)
        self.enter(step.scope(current.slot, audit=is_recorded))

    def enter_update(self, step: Step) -> None:
        """The update must draw alike on all ranks, or their copies of the model drift apart."""
        self.has_updated = True
        self.enter(step.scope_of("optimizer"))

    def leave(self, error: BaseException | None = None) -> None:
        self._open.__exit__(type(error) if error else None, error, None)

    def save(self, step: int, *, all_ranks_save: bool) -> dict[str, Any]:
        """Plain data, which is whole on rank 0."""
        checkpoint = self.service.checkpoint(f"step-{step}") if all_ranks_save else None
        epoch = self.position.epoch, self.position.epoch_began_at
        return Saved(self.seed, self._layout, self._threads, *epoch, checkpoint).as_dict()

    def close(self, error: BaseException | None) -> None:
        self.leave(error)
        self.plan = self.sum = None
        if self._has_started:
            self.watch.close()
        self.service.close(is_orderly=error is None)

    def _scope(self, *path: str | int, audit: bool = True) -> Scope:
        return Scope(self.seed, path, self.service if audit else None)

    def _start_watching(self, model: Any, device: Any, settings: Mapping[str, object]) -> None:
        # XLA would compile the fingerprints into every step.
        schedule = self._schedule if self.service.run and device.type != "xla" else Schedule()
        layout = {name.replace("_", " "): it for name, it in (self._layout or {}).items()}
        settings = {**settings, **layout, "fixed sum": bool(self.sum)}
        self.watch = Watch(self.service, model, (self.member, self.members), schedule, settings)
        if not self.sum:
            # The trainer then scales each loss for this number of ranks.
            self.watch.loss_stream = f"train/on-{self.members}"

    def _settle_seed(self, given: int | None, round: int) -> RoundSeed:
        if not self.saved:
            seed = checked.seed(torch.initial_seed() if given is None else given)
            return world.broadcast(RoundSeed(seed, round))
        seed = self.saved.seed.given
        if given is not None and world.broadcast(checked.seed(given)) != seed:
            self.say(f"training goes on with the checkpoint's seed {seed}, not with {given}")
        return self.saved.seed

    def _why_misdealt(self, model: Any) -> str | None:
        assert self.plan
        if self.plan.layout.is_dealt_round == bool(fsdp_modules(model)) or self.members == 1:
            return None
        return "the model is not sharded as the trainer's settings had said"

    def _require_even_slots(self) -> None:
        if self.plan and (slots := self.plan.layout.slots) % self.members:
            raise InvalidArgumentError(
                f"{self.members} ranks cannot share {slots} slots evenly, as they must where "
                "seedbank does not add the gradients; change the ranks or the global batch"
            )

    def _check_threads(self, device: Any) -> None:
        self._threads = torch.get_num_threads() if device.type == "cpu" else None
        then = self.saved.threads if self.saved else None
        counts = sorted(set(filter(None, world.gather(self._threads))))
        if counts and len({*counts, then or counts[0]}) > 1:
            was = f", and the checkpoint was trained with {then}" if then else ""
            self.say(
                f"torch has {' or '.join(map(str, counts))} threads for a rank{was}. On a CPU that "
                "changes the rounding, so the weights will not be those of an unbroken run; set "
                "OMP_NUM_THREADS to one number for all runs"
            )
