"""The peer of speed.py: the same models and recipes in eager PyTorch, made as fast as we know how.

Inputs are scaled once and kept in memory, everything is channels-last, and the optimiser is
fused. Each epoch is evaluated and saved, as ours is.
"""

import pathlib
import time

import numpy as np
import torch
from torch import nn

from robust_clip.data.dataset import Split
from robust_clip.workflows.task import Task


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(inplace=True), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(inplace=True), nn.AvgPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(inplace=True), nn.Linear(120, 84), nn.ReLU(inplace=True)),
        nn.Linear(84, 10),
    )


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = convolution(3, 64, 3), nn.ReLU(inplace=True)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


class Peer:
    """Trains on a task's own data and labels with plain cross-entropy, and no augmentation."""

    def __init__(self, task: Task) -> None:
        def tensors(split: Split) -> tuple[torch.Tensor, torch.Tensor]:
            x = task.scaling.on_host(split.features(slice(None)).astype(np.float32))
            return torch.from_numpy(x), torch.from_numpy(split.labels).long()

        self.config, self.train, self.test = task.settings, tensors(task.train), tensors(task.test)
        self.model = lenet() if self.config.model == "lenet" else resnet18()
        self.model.to(memory_format=torch.channels_last)
        options = {"lr": self.config.learning_rate, "weight_decay": self.config.weight_decay}
        if self.config.optimizer == "adam":
            self.optimizer = torch.optim.Adam(self.model.parameters(), fused=True, **options)
        else:
            options |= {"momentum": self.config.momentum, "nesterov": True}
            self.optimizer = torch.optim.SGD(self.model.parameters(), fused=True, **options)

    def epoch(self, folder: pathlib.Path, steps: int | None = None) -> float:
        """Seconds for one epoch. NHWC tensors, permuted, are channels-last without a copy."""
        started, (x, y) = time.perf_counter(), self.train
        self.model.train()
        for rows in torch.randperm(len(y)).split(self.config.batch_size)[:steps]:
            self.optimizer.zero_grad()
            logits = self.model(x[rows].permute(0, 3, 1, 2))
            nn.functional.cross_entropy(logits, y[rows]).backward()
            self.optimizer.step()
        self.model.eval()
        with torch.inference_mode():
            batches = zip(self.test[0].split(256), self.test[1].split(256), strict=True)
            sum(int((self.model(x.permute(0, 3, 1, 2)).argmax(1) == y).sum()) for x, y in batches)
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], folder / "peer.pt")
        return time.perf_counter() - started
