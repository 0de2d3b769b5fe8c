"""Made `trainers/` with the package of commit 5eb23ef, and tests/python on the path."""

import pickle
import shutil
import tempfile
from pathlib import Path

import torch
from test_lightning import fit
from test_transformers_steps import build

import seedbank

HERE = Path(__file__).parent / "trainers"


def keep(name, model):
    torch.save(torch.nn.utils.parameters_to_vector(model.parameters()).tolist(), HERE / name)


torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as folder:
    options = {"global_batch_size": 12, "accumulate_grad_batches": 1}
    keep("lightning.pt", fit(folder, saves={"every_n_train_steps": 5}, **options))
    shutil.copy(Path(folder, "step=5.ckpt"), HERE)
    (trainer := build(folder)).train()
    keep("transformers.pt", trainer.model)
    unneeded = shutil.ignore_patterns("training_args.bin")
    shutil.copytree(Path(folder, "checkpoint-6"), HERE / "checkpoint-6", ignore=unneeded)
values = seedbank.GeneratorState(7, 8), seedbank.Reservation(7, 8, 4)
(HERE / "values.pickle").write_bytes(pickle.dumps(values))
