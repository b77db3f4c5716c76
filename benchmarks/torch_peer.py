"""The peer of speed.py and accelerator.py: our models and recipes in eager PyTorch, made fast.

Inputs are scaled once and kept on the device, everything is channels-last, and the optimiser is
fused. Each epoch is evaluated and saved, as ours is.
"""

import pathlib
import time
from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from robust_clip.data.dataset import Split
from robust_clip.experiment.task import Task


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
    def __init__(self, inputs: int, inner: int, outputs: int, stride: int) -> None:
        super().__init__()
        relu = nn.ReLU(inplace=True)
        if inner == outputs:
            layers = [convolution(inputs, inner, 3, stride), relu, convolution(inner, outputs, 3)]
        else:
            layers = [convolution(inputs, inner, 1), relu, convolution(inner, inner, 3, stride)]
            layers += [relu, convolution(inner, outputs, 1)]
        self.body, same = nn.Sequential(*layers), inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet(depths: tuple[int, ...], growth: int, width: int) -> nn.Module:
    layers, inputs = [convolution(3, width, 3), nn.ReLU(inplace=True)], width
    for stage, depth in enumerate(depths):
        for index in range(depth):
            inner = width * 2**stage
            layers.append(Block(inputs, inner, growth * inner, 2 if stage and not index else 1))
            inputs = growth * inner
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


class FastNet(nn.Module):
    def __init__(self, width: int, sample: torch.Tensor) -> None:
        super().__init__()
        patches = nn.functional.unfold(sample, 2, stride=2).transpose(1, 2).reshape(-1, 12)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        white = (directions * (variances + 5e-4).rsqrt()).T.reshape(12, 3, 2, 2)
        self.register_buffer("whitening", torch.cat([white, -white]))
        layers, inputs = [], 24
        for index, thirds in enumerate((3, 3, 6, 6, 8)):
            outputs = width * thirds // 3
            layer, norm = nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
            nn.init.dirac_(layer.weight.data[:inputs])
            norm.momentum, norm.weight.requires_grad = 0.4, False
            layers += [layer, *[nn.MaxPool2d(2)] * (index in (0, 2)), norm, nn.ReLU(inplace=True)]
            inputs = outputs
        self.body = nn.Sequential(*layers, nn.MaxPool2d(4), nn.Flatten(), nn.Linear(inputs, 10))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.logits(x) if self.training else (self.logits(x) + self.logits(x.flip(3))) / 2

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(nn.functional.conv2d(x, self.whitening, stride=2).relu_()) / 16


class Muon(torch.optim.Optimizer):
    """The rule of robust_clip.training.muon, which torch.optim.Muon differs from."""

    def __init__(self, kernels: Iterable[torch.Tensor], rate: float, momentum: float) -> None:
        super().__init__(kernels, {"lr": rate, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for kernel in group["params"]:
            trace = self.state[kernel].setdefault("trace", torch.zeros_like(kernel))
            trace.mul_(group["momentum"]).add_(kernel.grad)
            x = kernel.grad.add(trace, alpha=group["momentum"]).reshape(len(kernel), -1)
            x /= x.norm() + 1e-7
            for _ in range(3):
                gram = x @ x.T
                x = torch.addmm(
                    x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
                )
            kernel.mul_(len(kernel) ** 0.5 / kernel.norm())
            kernel.sub_(x.view(kernel.shape), alpha=group["lr"])


class Peer:
    """Trains on a task's own data and labels with plain cross-entropy. Only fastnet augments."""

    def __init__(self, task: Task, device: str = "cpu") -> None:
        def tensors(split: Split) -> tuple[torch.Tensor, torch.Tensor]:
            x = task.scaling.on_host(split.features(slice(None)).astype(np.float32))
            return torch.from_numpy(x).to(device), torch.from_numpy(split.labels).long().to(device)

        # As JAX does on a GPU: the fastest kernels are searched for, and products use TF32.
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
        config = self.config = task.settings
        self.train, self.test = tensors(task.train), tensors(task.test)
        self.model = {
            "lenet": lenet,
            "resnet18": lambda: resnet((2, 2, 2, 2), 1, config.values["width"]),
            "resnet50": lambda: resnet((3, 4, 6, 3), 4, config.values["width"]),
            "fastnet": lambda: FastNet(
                config.values["width"], self.train[0][:500].permute(0, 3, 1, 2)
            ),
        }[config.model]()
        self.model.to(device, memory_format=torch.channels_last)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        assert config.learning_rate
        rate, decay = config.learning_rate, config.weight_decay
        if config.optimizer == "muon":
            self.optimizers = [
                Muon(
                    [weight for weight in trained if weight.ndim == 4], rate, config.momentum or 0
                ),
                torch.optim.Adam([w for w in trained if w.ndim < 4], rate / 12, fused=True),
            ]
            x = nn.functional.pad(self.train[0].permute(0, 3, 1, 2), (2,) * 4, "reflect")
            self.padded = x.permute(0, 2, 3, 1).contiguous()
        elif config.optimizer == "adam":
            self.optimizers = [torch.optim.Adam(trained, rate, weight_decay=decay, fused=True)]
        else:
            options = {"weight_decay": decay, "nesterov": True, "fused": True}
            self.optimizers = [torch.optim.SGD(trained, rate, config.momentum, **options)]

    def batch(self, rows: torch.Tensor) -> torch.Tensor:
        """NHWC tensors, permuted, are channels-last without a copy."""
        if self.config.model != "fastnet":
            return self.train[0][rows].permute(0, 3, 1, 2)
        top, left = torch.randint(5, (2, len(rows)), device=rows.device)
        # Every crop is a view, so one gather takes each example's own.
        x = self.padded.unfold(1, 32, 1).unfold(2, 32, 1).permute(0, 1, 2, 4, 5, 3)[rows, top, left]
        x[::2] = x[::2].flip(2)
        return x.permute(0, 3, 1, 2)

    def epoch(self, folder: pathlib.Path | None, steps: int | None = None) -> float:
        """Seconds for one epoch. With no folder, it is not saved."""
        started, y = time.perf_counter(), self.train[1]
        narrow = torch.autocast(y.device.type, torch.bfloat16, self.config.dtype == "bfloat16")
        self.model.train()
        for rows in torch.randperm(len(y), device=y.device).split(self.config.batch_size)[:steps]:
            self.model.zero_grad()
            with narrow:
                loss = nn.functional.cross_entropy(self.model(self.batch(rows)), y[rows])
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step()
        self.model.eval()
        with torch.inference_mode(), narrow:
            batches = zip(self.test[0].split(256), self.test[1].split(256), strict=True)
            right = sum(
                (self.model(x.permute(0, 3, 1, 2)).argmax(1) == y).sum() for x, y in batches
            )
        self.accuracy = int(right) / len(self.test[1])
        if folder:
            states = [part.state_dict() for part in (self.model, *self.optimizers)]
            torch.save(states, folder / "peer.pt")
        return time.perf_counter() - started
