"""The jobs whose files release 0.2.0 has left in tests/data/v3. They must stay as they are."""

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from torch import nn

import seedbank
import seedbank.lightning
import seedbank.transformers

POINTS = torch.arange(240.0).sin().view(48, 5)
ROWS = [{"x": it[:4], "labels": it[4]} for it in POINTS]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}


class Stream(torch.utils.data.IterableDataset):
    """It seeks, so its loader has a bookmark."""

    def __init__(self):
        self.start = self.done = self.reads = 0

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        self.done, self.start = self.start, 0
        while self.done < len(ROWS):
            self.done, self.reads = self.done + 1, self.reads + 1
            yield ROWS[self.done - 1]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = self.done = state["done"]


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def hugging_face(folder, checkpoint=None):
    """It trains twice, and the second round's checkpoints are of version 2."""
    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=2,
        max_steps=10,
        learning_rate=0.05,
        save_steps=6,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = seedbank.transformers.Trainer(
        Net(), arguments, train_dataset=Stream(), global_batch_size=12
    )
    if not checkpoint:
        trainer.train()
    trainer.train(checkpoint and str(checkpoint))
    return flat(trainer.model)


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.layers[0], optimizer)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        self.log("loss", loss := self.net(**batch)["loss"])
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD([it for it in self.parameters() if it.requires_grad], 0.05)


def fit(folder, checkpoint=None, devices=1):
    lightning.seed_everything(0, verbose=False)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=6, save_top_k=-1)
    trainer = seedbank.lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=3,
        global_batch_size=12,
        callbacks=[Thaw(), saver],
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(ROWS, 2, shuffle=True)
    trainer.fit(module := Module(), loader, ckpt_path=checkpoint)
    return flat(module)


def loader(dataset):
    return seedbank.Streams(5).loader(dataset, 2, slots=3)


def draw_after_a_resize(folder, checkpoint):
    with seedbank.join(seed=1, data_dir=folder) as run:
        run.restore(checkpoint, on_resize="derive")
        return torch.randint(2**31, ()).item()
