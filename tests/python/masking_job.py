"""A small BERT under our Hugging Face Trainer, with cropping, masking, dropout and clipping."""

import os
import random
import signal
import sys

import tokenizers
import torch
import transformers
from transformers import BertConfig, BertForMaskedLM, TrainerCallback

from seedbank.transformers import Trainer

WORDS = {word: id for id, word in enumerate(["[PAD]", "[MASK]", "[UNK]", *map(str, range(47))])}
TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(WORDS, unk_token="[UNK]")),
    pad_token="[PAD]",
    mask_token="[MASK]",
)
SHAPE = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


class Texts(torch.utils.data.Dataset):
    """Steps of 12 leave one of 3, in which a rank of three has no slot."""

    def __len__(self):
        return 39

    def __getitem__(self, index):
        index = range(39)[index]
        text = [3 + (index + place * place) % 47 for place in range(60)]
        start = random.randrange(20)
        return {"input_ids": text[start : start + 20 + index]}


def make(folder, accumulation, kind=Trainer, *, ours=(), dataset=None, **arguments):
    transformers.set_seed(0)
    arguments = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": accumulation,
        "learning_rate": 0.01,
        "max_grad_norm": 0.5,
        "save_steps": 3,
        "logging_steps": 1,
        "seed": 7,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    } | arguments
    keywords = {
        "model": BertForMaskedLM(BertConfig(**SHAPE, intermediate_size=16)),
        "args": transformers.TrainingArguments(str(folder), **arguments),
        "data_collator": transformers.DataCollatorForLanguageModeling(
            TOKENIZER, mlm_probability=0.4
        ),
        "train_dataset": Texts() if dataset is None else dataset,
        "eval_dataset": Texts(),
    }
    trainer = kind(**keywords | dict(ours))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7 and args.process_index == 0:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    folder, accumulation, fate = sys.argv[1:]
    trainer = make(folder, int(accumulation), dataloader_num_workers=int(fate == "crash"))
    if fate == "crash":
        trainer.add_callback(Crash)
    trainer.train(resume_from_checkpoint=fate == "resume")
    if trainer.is_world_process_zero():
        torch.save(list(trainer.model.parameters()), f"{folder}/weights.pt")
