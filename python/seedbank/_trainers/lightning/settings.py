"""The arguments and hyperparameters that may change a job's result."""

import re
from typing import Any

from seedbank._trainers.lightning.validation import monitored
from seedbank.torch._watch.explanations import EVALUATION_STEERS, NOTHING, THE_SCHEDULE

_OF_TRAINER = "precision gradient_clip_val gradient_clip_algorithm max_steps max_epochs"
_OF_TRAINER += " limit_train_batches limit_val_batches val_check_interval check_val_every_n_epoch"
_OF_TRAINER += " reload_dataloaders_every_n_epochs"
_WITHOUT_EFFECT = re.compile(
    r"""_.*|resume.*|.*(ckpt|checkpoint)(_(path|dir|file))?|(num_)?(workers|devices|gpus|nodes)
    |(local|global|node)_rank|(log|out|output|save|root)_?dir|(run|exp|experiment)_(name|id)""",
    re.VERBOSE,
)
"""Such a name differs in many a resume, and would then pass for the cause of any fault."""


def settings_of(pl: Any, trainer: Any) -> dict[str, object]:
    found = {it: getattr(trainer, it) for it in _OF_TRAINER.split()}
    steered = [*monitored(pl, trainer).values(), NOTHING]
    found[EVALUATION_STEERS] = THE_SCHEDULE if THE_SCHEDULE in steered else steered[0]
    for number, optimizer in enumerate(trainer.optimizers):
        owner = f"optimizer {number}" if number else "optimizer"
        found[owner] = type(optimizer).__name__
        found |= {f"{owner}.{name}": it for name, it in optimizer.defaults.items()}
    for owner, holder in [("hparams", trainer.lightning_module), ("data", trainer.datamodule)]:
        given = dict(getattr(holder, "hparams", None) or {}).items()
        found |= {f"{owner}.{k}": it for k, it in given if not _WITHOUT_EFFECT.fullmatch(str(k))}
    return found
