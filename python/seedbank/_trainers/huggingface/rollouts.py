"""TRL's trainers that generate their own batches, such as GRPO, RLOO and on-policy distillation.

Most compare the completions of one prompt, which they expect to find side by side across the ranks.
So each slot holds whole groups and generates for itself, before the step's first pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from seedbank._trainers.overriding import overridden, wrapped
from seedbank.torch._data.step import Step
from seedbank.torch._step.stepper import deterministic_in

_STEPS = "steps_per_generation"
_ACROSS_GROUPS = {
    "scale_rewards": lambda it: it == "batch",
    "multi_objective_aggregation": lambda it: it == "normalize_then_sum",
    "normalize_advantages": bool,
    "top_entropy_quantile": lambda it: it < 1,
    "use_adaptive_entropy": bool,
}
"""Lists the settings that take a statistic over whichever groups run side by side."""


def generates(trainer: Any) -> bool:
    """Returns whether the trainer is one of TRL's that generate their own batches."""
    return hasattr(trainer, "_generate_and_score_completions")


def spreads_batches(trainer: Any) -> bool:
    """Returns whether it generates in a way of its own, for as many passes as a rank accumulates."""
    buffers = hasattr(trainer, "_buffered_inputs") and not generates(trainer)
    return buffers and not hasattr(trainer.args, _STEPS)


def why_not_by_slots(trainer: Any, global_batch: int) -> str | None:
    """Returns why each slot cannot generate for itself under these settings, or None if it can."""
    args, size = trainer.args, trainer._train_batch_size
    if size % (generations := getattr(args, "num_generations", 1)):
        return (
            f"a batch of {size} does not hold whole groups of {generations} generations, so "
            "a prompt's rewards would be compared across ranks; make per_device_train_batch_size a "
            "multiple of num_generations"
        )
    is_for_a_step = getattr(args, _span_of(trainer)) == args.gradient_accumulation_steps
    is_repeated = getattr(args, "num_iterations", 1) > 1
    if is_repeated or not (is_for_a_step or args.generation_batch_size == global_batch):
        return (
            "rollouts are not generated for one step at a time, and a checkpoint does not hold them; "
            "leave num_iterations, steps_per_generation and generation_batch_size at their defaults"
        )
    if args.use_vllm:
        return "vLLM generates with a generator of its own, for all the ranks together; set use_vllm=False"
    for name in "use_transformers_continuous_batching", "use_transformers_paged":
        if getattr(args, name, False):
            return (
                "continuous batching seeds its draws by the rank, and batches the prompts as they "
                f"reach its thread; set {name}=False"
            )
    for name, is_set in _ACROSS_GROUPS.items():
        if hasattr(args, name) and is_set(value := getattr(args, name)):
            return (
                f"{name}={value!r} takes a statistic over whichever slots run side by side; leave "
                "it at its default"
            )
    return None


@contextlib.contextmanager
def loading(trainer: Any, global_batch: int) -> Iterator[None]:
    """Makes a loader that is built within the block list each group once, in whole steps."""
    args = trainer.args
    with contextlib.ExitStack() as stack:
        stack.enter_context(_spanning(trainer, 1))
        if hasattr(args, "generation_batch_size"):
            stack.enter_context(overridden(args, generation_batch_size=global_batch))
        else:
            # The trainer then multiplies these two for it.
            stack.enter_context(overridden(args, per_device_train_batch_size=global_batch))
            stack.enter_context(overridden(trainer.accelerator.state, num_processes=1))
        yield


def generate(trainer: Any, step: Step, prompts: list[Any]) -> list[Any]:
    """Generates each pass's completions, and returns this rank's batches as the loss takes them.

    Every rank calls it before the step's first pass.
    """
    trainer.model.train()
    batches = []
    for current, batch in zip(step.passes, prompts):
        with (
            _spanning(trainer, 1),
            deterministic_in(step.scope_of("rollout", current.slot), step.exactness),
        ):
            batches.append(trainer._prepare_inputs(batch))
    if "num_items_in_batch" in batches[0]:
        own = (
            _count_tokens(it) for it, current in zip(batches, step.passes) if not current.is_spare
        )
        tokens = torch.as_tensor(sum(own), device=trainer.args.device)
        # The loss divides that by the ranks again, which is exact in 64 bits.
        tokens = trainer.accelerator.reduce(tokens, "sum").clamp(min=1).double()
        for batch in batches:
            batch["num_items_in_batch"] = tokens * trainer.accelerator.num_processes
    return batches


@contextlib.contextmanager
def computing(trainer: Any, step: Step) -> Iterator[None]:
    """Makes the trainer act within the block as one rank that has generated for the whole step."""
    with (
        _spanning(trainer, step.slots),
        wrapped(trainer, _prepare_inputs=_as_generated),
    ):
        yield


@contextlib.contextmanager
def evaluating(trainer: Any) -> Iterator[bool]:
    """Makes a batch's loss its own within the block, if it has whole groups, and says whether it has."""
    generations = getattr(trainer, "num_generations_eval", getattr(trainer, "num_generations", 1))
    if not generates(trainer) or trainer.args.eval_batch_size % generations:
        yield False
        return

    def with_own_tokens(stock: Callable[[Any], Any], prompts: Any) -> Any:
        if "num_items_in_batch" in (batch := stock(prompts)):
            tokens = _count_tokens(batch).clamp(min=1).double()
            batch["num_items_in_batch"] = tokens * trainer.accelerator.num_processes
        return batch

    with wrapped(trainer, _prepare_inputs=with_own_tokens):
        yield True


def _span_of(trainer: Any) -> str:
    """Names the argument that says for how many passes the trainer generates at once."""
    return _STEPS if hasattr(trainer.args, _STEPS) else "gradient_accumulation_steps"


def _spanning(trainer: Any, passes: int) -> contextlib.AbstractContextManager[None]:
    return overridden(trainer.args, **{_span_of(trainer): passes})


def _as_generated(stock: Callable[..., Any], batch: Any) -> Any:
    return batch


def _count_tokens(batch: dict[str, Any]) -> Any:
    return (batch["completion_mask"] * batch.get("tool_mask", 1)).long().sum()
