"""Writes a tiny Qwen2, and data in the form of each tool, into the current folder."""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ROWS = 63
"""An epoch so ends with a step of one full batch and one short one."""


def write_model(folder):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {it: number for number, it in enumerate(letters + SPECIAL)}
    tokenizer = transformers.Qwen2Tokenizer(vocabulary, [], extra_special_tokens=SPECIAL[1:])
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_dropout": 0.1}
    torch.manual_seed(0)
    config = transformers.Qwen2Config(vocab_size=len(vocabulary), **sizes, **heads)
    transformers.Qwen2ForCausalLM(config).save_pretrained(folder)


def write_rows(file, *columns):
    draw = random.Random(file)
    words = ["seed", "bank", "slot", "rank", "step", "pass", "a", "of"]
    rows = (
        {it: " ".join(draw.choices(words, k=draw.randint(2, 9))) + "\n" for it in columns}
        for _ in range(ROWS)
    )
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("".join(f"{json.dumps(it)}\n" for it in rows))


if __name__ == "__main__":
    write_model("model")
    write_rows("texts/train.jsonl", "text")
    write_rows("prompts/train.jsonl", "prompt")
    write_rows("preferences/train.jsonl", "prompt", "chosen", "rejected")
    write_rows("pairs/train.jsonl", "anchor", "positive")
    write_rows("chats.jsonl", "instruction", "input", "output")
    Path("dataset_info.json").write_text(json.dumps({"chats": {"file_name": "chats.jsonl"}}))
