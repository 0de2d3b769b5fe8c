"""A timm ResNet with BatchNorm, mixup and an average in a batch hook, under LightningCLI."""

import os
import signal

import lightning
import timm
import timm.data
import timm.utils
import torch
from lightning.pytorch.cli import LightningCLI

from seedbank.lightning import Trainer


class Classifier(lightning.LightningModule):
    def __init__(self, dies_at: int = -1):
        super().__init__()
        self.dies_at = dies_at
        shape = {"channels": (8, 8, 16, 16), "num_classes": 5, "drop_path_rate": 0.1}
        self.net = timm.create_model("resnet18", **shape)
        self.average = timm.utils.ModelEmaV3(self.net, decay=0.9)
        self.mixup = timm.data.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=5)

    def train_dataloader(self):
        images = torch.randn(40, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        data = torch.utils.data.TensorDataset(images, torch.arange(40) % 5)
        return torch.utils.data.DataLoader(data, 2, shuffle=True)

    def on_train_batch_start(self, batch, index):
        if self.global_step == self.dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        batch[:] = self.mixup(*batch)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *_):
        self.average.update(self.net)

    def on_train_end(self):
        if self.trainer.is_global_zero:
            state = list(self.state_dict().values())
            torch.save(state, f"{self.trainer.default_root_dir}/weights.pt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.001, momentum=0.9)


if __name__ == "__main__":
    defaults = {"accelerator": "cpu", "max_epochs": 3, "logger": False}
    LightningCLI(
        Classifier, trainer_class=Trainer, trainer_defaults=defaults, save_config_callback=None
    )
