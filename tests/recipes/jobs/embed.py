"""An ordinary job of sentence-transformers, which knows nothing of seedbank."""

from datasets import load_dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import HfArgumentParser

(arguments,) = HfArgumentParser(SentenceTransformerTrainingArguments).parse_args_into_dataclasses()
model = SentenceTransformer("model")
pairs = load_dataset("pairs", split="train")
SentenceTransformerTrainer(
    model, arguments, pairs, loss=MultipleNegativesRankingLoss(model)
).train()
