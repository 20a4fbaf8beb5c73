"""Train ResNet-18 for two short epochs on generated photos, and record the run to run.jsonl."""

import tempfile
from pathlib import Path

import lightning
import torch
import torchvision
from torch.utils.data import DataLoader, Subset
from torchvision.transforms import v2

import gpucast


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.resnet18()

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


with tempfile.TemporaryDirectory() as folder:
    for index in range(256):
        path = Path(folder, "photos", str(index % 4), f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        v2.functional.to_pil_image(torch.rand(3, 48, 64)).resize((640, 480)).save(path)
    transform = v2.Compose([v2.RandomResizedCrop(64), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    photos = torchvision.datasets.ImageFolder(Path(folder, "photos"), transform)

    callback = gpucast.RecorderCallback("run.jsonl")
    trainer = lightning.Trainer(max_epochs=2, default_root_dir=folder, logger=False, callbacks=[callback])
    trainer.fit(Classifier(), DataLoader(photos, 32, shuffle=True), DataLoader(Subset(photos, range(32)), 32))
