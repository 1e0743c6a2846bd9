"""VGG (Simonyan and Zisserman, 2014), whose `features` serve style transfer and perceptual losses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from microdl import nn
from microdl._tensor import Tensor
from microdl.vision.models._weights import Builder, WeightsEnum, builder, imagenet

_CHANNELS = (64, 128, 256, 512, 512)  # of each stage
_CONVOLUTIONS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


class VGG(nn.Module):
    """`features` that end with 512 channels, pooled to 7x7, and a `classifier` of three linear layers."""

    def __init__(
        self, features: nn.Module, num_classes: int = 1000, init_weights: bool = True, dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.features, self.avgpool, self.classifier = features, nn.AdaptiveAvgPool2d((7, 7)), nn.Sequential()
        for inputs in (512 * 7 * 7, 4096):
            self.classifier.extend([nn.Linear(inputs, 4096), nn.ReLU(inplace=True), nn.Dropout(dropout)])
        self.classifier.append(nn.Linear(4096, num_classes))
        if init_weights:
            self.apply(initialize)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


def initialize(layer: nn.Module) -> None:
    """He's weights for a convolution, small ones for a linear layer, and no bias."""
    if isinstance(layer, nn.Conv2d):
        nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    elif isinstance(layer, nn.Linear):
        nn.init.normal_(layer.weight, 0, 0.01)
    if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
        nn.init.zeros_(layer.bias)


def _features(counts: Sequence[int], batch_norm: bool) -> nn.Sequential:
    layers, inputs = nn.Sequential(), 3
    for outputs, count in zip(_CHANNELS, counts, strict=True):
        for _ in range(count):
            norm = [nn.BatchNorm2d(outputs)] if batch_norm else []
            layers.extend([nn.Conv2d(inputs, outputs, 3, padding=1), *norm, nn.ReLU(inplace=True)])
            inputs = outputs
        layers.append(nn.MaxPool2d(2, 2))
    return layers


def _vgg(depth: int, choices: type[WeightsEnum], batch_norm: bool = False) -> Builder[VGG]:
    def make(**options: Any) -> VGG:
        return VGG(_features(_CONVOLUTIONS[depth], batch_norm), **options)

    return builder(f"vgg{depth}{'_bn' * batch_norm}", f"VGG-{depth}{' with batch norm' * batch_norm}", choices, make)


class VGG11_Weights(WeightsEnum):
    """The published weights of VGG-11."""

    IMAGENET1K_V1 = DEFAULT = imagenet("vgg11-8a719046", 132_863_336, 69.020, 88.628)


class VGG11_BN_Weights(WeightsEnum):
    """The published weights of VGG-11 with batch norm."""

    IMAGENET1K_V1 = DEFAULT = imagenet("vgg11_bn-6002323d", 132_868_840, 70.370, 89.810)


class VGG13_Weights(WeightsEnum):
    """The published weights of VGG-13."""

    IMAGENET1K_V1 = DEFAULT = imagenet("vgg13-19584684", 133_047_848, 69.928, 89.246)


class VGG13_BN_Weights(WeightsEnum):
    """The published weights of VGG-13 with batch norm."""

    IMAGENET1K_V1 = DEFAULT = imagenet("vgg13_bn-abd245e5", 133_053_736, 71.586, 90.374)


class VGG16_Weights(WeightsEnum):
    """The published weights of VGG-16."""

    IMAGENET1K_V1 = DEFAULT = imagenet("vgg16-397923af", 138_357_544, 71.592, 90.382)


class VGG16_BN_Weights(WeightsEnum):
    """The published weights of VGG-16 with batch norm."""

    IMAGENET1K_V1 = DEFAULT = imagenet("vgg16_bn-6c64b313", 138_365_992, 73.360, 91.516)


class VGG19_Weights(WeightsEnum):
    """The published weights of VGG-19."""

    IMAGENET1K_V1 = DEFAULT = imagenet("vgg19-dcbb9e9d", 143_667_240, 72.376, 90.876)


class VGG19_BN_Weights(WeightsEnum):
    """The published weights of VGG-19 with batch norm."""

    IMAGENET1K_V1 = DEFAULT = imagenet("vgg19_bn-c79401a0", 143_678_248, 74.218, 91.842)


vgg11, vgg11_bn = _vgg(11, VGG11_Weights), _vgg(11, VGG11_BN_Weights, batch_norm=True)
vgg13, vgg13_bn = _vgg(13, VGG13_Weights), _vgg(13, VGG13_BN_Weights, batch_norm=True)
vgg16, vgg16_bn = _vgg(16, VGG16_Weights), _vgg(16, VGG16_BN_Weights, batch_norm=True)
vgg19, vgg19_bn = _vgg(19, VGG19_Weights), _vgg(19, VGG19_BN_Weights, batch_norm=True)
