"""The fits whose loader or gradient sum cannot be ours, and those that are refused."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from seedbank._trainers import loaders
from seedbank._trainers.plan import Plan
from seedbank.errors import InvalidArgumentError
from seedbank.torch._shards import fsdp_modules


def check(trainer: Any, plan: Plan, loader: Any) -> None:
    """Raises `InvalidArgumentError` if the loader's order is ambiguous or the plan cannot run."""
    ranks = plan.layout.members
    would_shuffle = ranks > 1 and trainer._accelerator_connector.use_distributed_sampler
    if would_shuffle and loaders.is_unshuffled(loader):
        raise InvalidArgumentError(
            "the training loader does not ask to be shuffled, yet Lightning shuffles it on "
            "several devices and not on one, so say which is meant: give the loader "
            "shuffle=True, or keep its order with Trainer(use_distributed_sampler=False)"
        )
    if plan.passes > 1 and not trainer.lightning_module.automatic_optimization:
        raise InvalidArgumentError(
            f"with manual optimization a rank has one slot in a step, and this global batch "
            f"gives each of the {ranks} ranks {plan.passes}; leave out global_batch_size"
        )
    if trainer.strategy.handles_gradient_accumulation and plan.passes != plan.accumulation:
        raise InvalidArgumentError(
            f"under {type(trainer.strategy).__name__}, this global batch on {ranks} ranks "
            f"needs accumulate_grad_batches={plan.passes}, not {plan.accumulation}"
        )


def why_not_ours(pl: Any, trainer: Any) -> str | None:
    """Returns why seedbank cannot load this fit's data, or None if it can."""
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    if replicas != trainer.world_size:
        return "tensor parallelism gives several ranks the same batch; shard the model with FSDP2 alone"
    if isinstance(trainer.strategy, pl.strategies.XLAStrategy):
        return "XLA has its own loader and its own sum; train on GPUs or CPUs"
    if any(isinstance(it, pl.callbacks.GradientAccumulationScheduler) for it in trainer.callbacks):
        return (
            "a GradientAccumulationScheduler changes the global batch; call fit once for each size, "
            "with that global_batch_size"
        )
    if trainer.overfit_batches:
        return "overfit_batches replaces the sampler; give the loader a Subset of the data"
    signatures = importlib.import_module(f"{pl.__name__}.utilities.signature_utils")
    step = trainer.lightning_module.training_step
    if signatures.is_param_in_hook_signature(step, "dataloader_iter", explicit=True):
        return "training_step fetches its own batches; have it take `batch` in place of `dataloader_iter`"
    return None


def why_not_summed(pl: Any, trainer: Any) -> str | None:
    """Returns why seedbank cannot add this fit's gradients, or None if it can."""
    strategy = trainer.strategy
    plain = pl.strategies.SingleDeviceStrategy, pl.strategies.DDPStrategy
    is_known = isinstance(strategy, plain) or fsdp_modules(trainer.lightning_module)
    if not is_known or strategy.handles_gradient_accumulation:
        return f"{type(strategy).__name__} adds the gradients itself; use DDP, or FSDP2 through ModelParallelStrategy"
    if not trainer.lightning_module.automatic_optimization:
        return (
            "with manual optimization, the module decides when gradients are added; use automatic "
            "optimization, or one device and no accumulation"
        )
    if any(isinstance(it, torch.optim.LBFGS) for it in trainer.optimizers):
        return "LBFGS steers by the loss of one rank's slot; use one device and no accumulation"
    return None
