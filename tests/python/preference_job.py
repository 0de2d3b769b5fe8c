"""TRL's DPO on a toy model, with a reference that follows it and the best model loaded at the end."""

import sys
import time
from pathlib import Path

import datasets
import tokenizers
import transformers
import trl
from fates import digest

from seedbank.transformers import TrainerMixin

WORDS = {word: id for id, word in enumerate(["<pad>", "<eos>", *map(str, range(48))])}
SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(WORDS, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def llama():
    transformers.set_seed(0)
    config = transformers.LlamaConfig(vocab_size=50, num_attention_heads=2, **SHAPE)
    return transformers.LlamaForCausalLM(config)


def pairs(count, better, worse):
    rows = [
        (f"{it} ", f"{it * better % 7} " * (1 + it % 3), f"{it * worse % 7} ")
        for it in range(count)
    ]
    return datasets.Dataset.from_list(
        [dict(zip(["prompt", "chosen", "rejected"], it)) for it in rows]
    )


class Trainer(TrainerMixin, trl.DPOTrainer):
    pass


class Waiting(transformers.TrainerCallback):
    """Holds step 5 up for as long as there is a file `wait`, so that a signal finds it there."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5 and (file := Path(args.output_dir, "wait")).exists():
            file.with_name("waiting").touch()
            while not any(
                it.jit_manager.is_checkpoint_requested
                for it in trainer.callback_handler.callbacks
                if hasattr(it, "jit_manager")
            ):
                time.sleep(0.05)


if __name__ == "__main__":
    arguments = trl.DPOConfig(
        sys.argv[1],
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        max_steps=12,
        learning_rate=0.02,
        sync_ref_model=True,
        ref_model_sync_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        load_best_model_at_end=True,
        enable_jit_checkpoint=True,
        use_cpu=True,
        bf16=False,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(
        llama(),
        llama(),
        arguments,
        train_dataset=pairs(48, 2, 3),
        eval_dataset=pairs(11, 2, 3),
        processing_class=tokenizer(),
        callbacks=[Waiting],
        global_batch_size=12,
    )
    trainer.train(resume_from_checkpoint=True)
    if trainer.is_world_process_zero():
        weights = digest([*trainer.model.parameters(), *trainer.ref_model.parameters()])
        print(f"weights {weights} of step {trainer.state.best_global_step}")
