"""Which changed setting can cause which difference in a repeated step."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from seedbank._client.history import Difference
from seedbank.torch._watch.settings import LIBRARIES

EVALUATION_STEERS = "evaluation steers"
"""A trainer gives this setting one of the three values below."""
THE_SCHEDULE, THE_BEST_MODEL, NOTHING = "the schedule", "the best model", "nothing"

_CAUSES = "data", "draws", "forward", "gradients", "weights", "buffers", "state"
"""Each leads to the next. A step names the first in which it differs from its record."""
_TOLERANCE, _COARSE_TOLERANCE = 1e-4, 3e-2
"""Rounding moves a loss by at most this share in float32, and where fewer bits may be in use."""

_OBSERVED = re.compile("parameter dtype")
_OF_HOST = re.compile(r"cpu|torch\.cpu|threads|mkldnn.*")
_OF_ROUNDING = re.compile(
    r"""(torch|numpy|paddle|cuda|cudnn)(\..*)?|python|machine|libc|device|ranks|fixed.sum|deterministic.algorithms
    |CUBLAS_WORKSPACE_CONFIG|full_determinism|bf16|fp16|tf32|precision|torch_compile.*|fsdp.*
    |(gradient|activation)_checkpointing.*|(use_)?liger_kernel.*|"""
    + "|".join(LIBRARIES),
    re.VERBOSE,
)
_OF_EVALUATION = re.compile(
    rf"""(.*_)?(eval|val|test)(_.*)?|(metric_for|load)_best_model.*|greater_is_better
    |prediction_loss_only|predict_with_generate|generation_(max_length|num_beams|config)
    |{re.escape(EVALUATION_STEERS)}""",
    re.VERBOSE,
)
_OF_UPDATE = re.compile(
    r"""lr(_.*)?|learning_rate|warmup_.*|weight_decay|adam_.*|optim.*|max_grad_norm|gradient_clip_.*
    |max_steps|max_epochs|num_train_epochs""",
    re.VERBOSE,
)
_OF_DATA = re.compile(
    r"""data\..*|dataloader_.*|train_sampling_strategy|group_by_length|length_column_name|data_seed
    |remove_unused_columns|limit_train_batches|reload_dataloaders_.*|slots|batch.size|epoch.slots""",
    re.VERBOSE,
)
_OF_LOSS = re.compile(r"model\..*|label_smoothing_factor|neftune_noise_alpha")


class Change(NamedTuple):
    """A setting that has changed, and that may steer training."""

    text: str
    causes: tuple[str, ...]
    """It can be the reason why a step first differs in one of these."""
    is_of_rounding: bool = False

    def explains(self, difference: Difference, tolerance: float) -> bool:
        is_small = difference.loss_error is not None and difference.loss_error <= tolerance
        return difference.cause in self.causes and (is_small or not self.is_of_rounding)


def changes(then: Mapping[str, str], now: Mapping[str, str]) -> list[Change]:
    """Lists the settings that both state, and differently, but not those that have no effect."""
    both = then, now
    found = (
        Change(f"{name} was {then[name]} and is {value}", *_effect_of(name, both))
        for name, value in now.items()
        if then.get(name, value) != value
    )
    return [it for it in found if it.causes]


def explaining(
    difference: Difference, then: Mapping[str, str], now: Mapping[str, str], *, is_thinned: bool
) -> list[str]:
    """Lists the changes that can have caused a difference."""
    found = changes(then, now)
    if now.get("device", "cpu") != "cpu" and now.get("deterministic algorithms") != "True":
        found.append(Change("the device's kernels may be nondeterministic", _from("forward"), True))
    if is_thinned:
        # An earlier step without a record may have changed the weights.
        widened = (it._replace(causes=it.causes + _from("forward")) for it in found)
        found = [wide if it.causes != ("state",) else it for it, wide in zip(found, widened)]
    tolerance = _COARSE_TOLERANCE if _is_coarse(then) or _is_coarse(now) else _TOLERANCE
    return [it.text for it in found if it.explains(difference, tolerance)]


def _effect_of(name: str, both: tuple[Mapping[str, str], ...]) -> tuple[tuple[str, ...], bool]:
    """A setting that we do not know, such as a subclass's, can cause anything."""
    own_name = re.sub(r"^(hparams|data)\.", "", name)
    if _OBSERVED.fullmatch(name):
        return (), False
    if _OF_HOST.fullmatch(name):
        computes_on_host = any("cpu" in it.get("device", "cpu") for it in both)
        return _CAUSES if computes_on_host else ("data",), True
    if _OF_ROUNDING.fullmatch(name):
        return _CAUSES, True
    if _OF_EVALUATION.fullmatch(own_name):
        steered = {it.get(EVALUATION_STEERS) for it in both}
        if THE_SCHEDULE in steered:
            return _from("weights"), False
        return ("state",) if THE_BEST_MODEL in steered else (), False
    if _OF_UPDATE.fullmatch(own_name):
        return _from("weights"), False
    if _OF_DATA.fullmatch(name):
        return ("data",), False
    return _from("draws") if _OF_LOSS.fullmatch(name) else _CAUSES, False


def _from(cause: str) -> tuple[str, ...]:
    return _CAUSES[_CAUSES.index(cause) :]


def _is_coarse(settings: Mapping[str, str]) -> bool:
    """An accelerator may compute with fewer bits although no setting says so."""
    has_half = any("16" in settings.get(it, "") for it in ("precision", "parameter dtype"))
    has_half |= "True" in (settings.get("bf16"), settings.get("fp16"))
    return has_half or settings.get("device", "cpu") != "cpu"
