"""The values of --model. Internal: docs/library.md lists the public names."""

from robust_clip.models import convnet, fastnet, mlp, resnet
from robust_clip.models.model import Architecture

MODELS: dict[str, Architecture] = {
    "linear": mlp.LINEAR,
    "mlp": mlp.PERCEPTRON,
    "lenet": convnet.LENET,
    "cnn": convnet.CNN,
    "fastnet": fastnet.FASTNET,
    "resnet18": resnet.RESNET18,
    "resnet50": resnet.RESNET50,
}
