"""The arguments that may change a job's result."""

import re
from typing import Any

from seedbank._trainers.huggingface.evaluation import steered
from seedbank.torch._watch.explanations import EVALUATION_STEERS

_WITHOUT_EFFECT = re.compile(
    r"""(output_dir|run_name|project|report_to|disable_tqdm|resume_from_checkpoint|local_rank|seed
    |gradient_accumulation_steps|generation_batch_size|steps_per_generation|use_cpu|debug
    |ignore_data_skip|enable_jit_checkpoint|restore_callback_states_from_checkpoint|skip_memory_metrics
    |dataloader_(num_workers|pin_memory|persistent_workers|prefetch_factor)|dataset_num_proc
    |(logging|log|save|hub|push_to|ddp|do|trackio|include|overwrite|torch_empty_cache)_.*
    |model\._.*|model\.(architectures|dtype|transformers_version|use_cache))""",
    re.VERBOSE,
)
"""The steps' layout and the seed are recorded apart, and saving changes a model's config."""


def settings_of(trainer: Any) -> dict[str, object]:
    """Returns all that are not known to have no effect, since a subclass brings its own."""
    config = getattr(trainer.model, "config", None)
    of_model = config.to_dict() if hasattr(config, "to_dict") else {}  # type: ignore[union-attr]
    found = trainer.args.to_dict() | {f"model.{name}": it for name, it in of_model.items()}
    found[EVALUATION_STEERS] = steered(trainer)
    return {name: it for name, it in found.items() if not _WITHOUT_EFFECT.fullmatch(name)}
