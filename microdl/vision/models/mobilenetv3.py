"""MobileNetV3 (Howard et al., 2019)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from microdl import nn
from microdl._tensor import Tensor
from microdl.vision.models._weights import WeightsEnum, builder, imagenet
from microdl.vision.models.vgg import initialize

Layer = Callable[..., nn.Module]

# Tables 1 and 2 of the paper. Each block's kernel, expanded and output channels, squeeze-and-excitation, activation
# and stride. The last three blocks are the tail.
_LARGE = (
    (3, 16, 16, False, "RE", 1), (3, 64, 24, False, "RE", 2), (3, 72, 24, False, "RE", 1),
    (5, 72, 40, True, "RE", 2), (5, 120, 40, True, "RE", 1), (5, 120, 40, True, "RE", 1),
    (3, 240, 80, False, "HS", 2), (3, 200, 80, False, "HS", 1), (3, 184, 80, False, "HS", 1),
    (3, 184, 80, False, "HS", 1), (3, 480, 112, True, "HS", 1), (3, 672, 112, True, "HS", 1),
    (5, 672, 160, True, "HS", 2), (5, 960, 160, True, "HS", 1), (5, 960, 160, True, "HS", 1),
)  # fmt: skip
_SMALL = (
    (3, 16, 16, True, "RE", 2), (3, 72, 24, False, "RE", 2), (3, 88, 24, False, "RE", 1), (5, 96, 40, True, "HS", 2),
    (5, 240, 40, True, "HS", 1), (5, 240, 40, True, "HS", 1), (5, 120, 48, True, "HS", 1), (5, 144, 48, True, "HS", 1),
    (5, 288, 96, True, "HS", 2), (5, 576, 96, True, "HS", 1), (5, 576, 96, True, "HS", 1),
)  # fmt: skip


def _rounded(channels: float) -> int:
    """The nearest multiple of 8, or the next if that would lose more than a tenth."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * channels else nearest


def _unit(
    inputs: int, outputs: int, norm: Layer, activation: Layer | None, kernel: int = 1, stride: int = 1,
    dilation: int = 1, groups: int = 1,
) -> nn.Sequential:  # fmt: skip
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, groups, bias=False)
    return nn.Sequential(conv, norm(outputs), *([activation(inplace=True)] if activation else []))


class InvertedResidualConfig:
    """The sizes of one block. `activation` is "RE" for ReLU or "HS" for hardswish."""

    def __init__(
        self, input_channels: int, kernel: int, expanded_channels: int, out_channels: int, use_se: bool,
        activation: str, stride: int, dilation: int, width_mult: float,
    ) -> None:  # fmt: skip
        widths = (_rounded(each * width_mult) for each in (input_channels, expanded_channels, out_channels))
        self.input_channels, self.expanded_channels, self.out_channels = widths
        self.kernel, self.stride, self.dilation = kernel, stride, dilation
        self.use_se, self.use_hs = use_se, activation == "HS"


class SqueezeExcitation(nn.Module):
    """Scale each channel by a gate computed from the means of all the channels."""

    def __init__(self, input_channels: int, squeeze_channels: int) -> None:
        super().__init__()
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc1 = nn.Conv2d(input_channels, squeeze_channels, 1)
        self.fc2 = nn.Conv2d(squeeze_channels, input_channels, 1)
        self.activation, self.scale_activation = nn.ReLU(), nn.Hardsigmoid()

    def forward(self, input: Tensor) -> Tensor:
        return input * self.scale_activation(self.fc2(self.activation(self.fc1(self.avgpool(input)))))


class InvertedResidual(nn.Module):
    """A depthwise convolution between two 1x1s that widen and narrow, beside a shortcut where the shape is kept."""

    def __init__(self, cnf: InvertedResidualConfig, norm_layer: Layer, se_layer: Layer = SqueezeExcitation) -> None:
        super().__init__()
        width, activation = cnf.expanded_channels, nn.Hardswish if cnf.use_hs else nn.ReLU
        self.block = nn.Sequential()
        if width != cnf.input_channels:
            self.block.append(_unit(cnf.input_channels, width, norm_layer, activation))
        stride = cnf.stride if cnf.dilation == 1 else 1
        self.block.append(_unit(width, width, norm_layer, activation, cnf.kernel, stride, cnf.dilation, width))
        if cnf.use_se:
            self.block.append(se_layer(width, _rounded(width // 4)))
        self.block.append(_unit(width, cnf.out_channels, norm_layer, None))
        self.out_channels = cnf.out_channels
        self.use_res_connect = cnf.stride == 1 and cnf.input_channels == cnf.out_channels

    def forward(self, input: Tensor) -> Tensor:
        return self.block(input).add_(input) if self.use_res_connect else self.block(input)


class MobileNetV3(nn.Module):
    """`features` made of inverted residual blocks, and a `classifier` of two linear layers."""

    def __init__(
        self, inverted_residual_setting: Sequence[InvertedResidualConfig], last_channel: int, num_classes: int = 1000,
        block: Layer | None = None, norm_layer: Layer | None = None, dropout: float = 0.2,
    ) -> None:  # fmt: skip
        super().__init__()
        block, norm = block or InvertedResidual, norm_layer or partial(nn.BatchNorm2d, eps=1e-3, momentum=0.01)
        first, last = inverted_residual_setting[0].input_channels, inverted_residual_setting[-1].out_channels
        self.features = nn.Sequential(
            _unit(3, first, norm, nn.Hardswish, kernel=3, stride=2),
            *(block(config, norm) for config in inverted_residual_setting),
            _unit(last, 6 * last, norm, nn.Hardswish),
        )
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        hidden = nn.Linear(6 * last, last_channel), nn.Hardswish(inplace=True), nn.Dropout(dropout, inplace=True)
        self.classifier = nn.Sequential(*hidden, nn.Linear(last_channel, num_classes))
        self.apply(initialize)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


def _mobilenet(
    table: Sequence[Any], hidden: int, width_mult: float = 1.0, reduced_tail: bool = False, dilated: bool = False,
    **options: Any,
) -> MobileNetV3:  # fmt: skip
    """For dense prediction the tail may have half the channels, and a dilation in place of its stride."""
    configs, inputs, tail, divisor = [], 16, len(table) - 3, 2 if reduced_tail else 1
    for number, (kernel, expanded, outputs, use_se, activation, stride) in enumerate(table):
        expanded //= divisor if number > tail else 1
        outputs //= divisor if number >= tail else 1
        dilation = 2 if dilated and number >= tail else 1
        configs.append(
            InvertedResidualConfig(inputs, kernel, expanded, outputs, use_se, activation, stride, dilation, width_mult)
        )
        inputs = outputs
    return MobileNetV3(configs, _rounded(hidden // divisor * width_mult), **options)


class MobileNet_V3_Large_Weights(WeightsEnum):
    """The published weights of MobileNetV3-Large."""

    IMAGENET1K_V1 = imagenet("mobilenet_v3_large-8738ca79", 5_483_032, 74.042, 91.340)
    IMAGENET1K_V2 = DEFAULT = imagenet("mobilenet_v3_large-5c1a4163", 5_483_032, 75.274, 92.566, resize_size=232)


class MobileNet_V3_Small_Weights(WeightsEnum):
    """The published weights of MobileNetV3-Small."""

    IMAGENET1K_V1 = DEFAULT = imagenet("mobilenet_v3_small-047dcff4", 2_542_856, 67.668, 87.402)


mobilenet_v3_large = builder(
    "mobilenet_v3_large", "MobileNetV3-Large", MobileNet_V3_Large_Weights, partial(_mobilenet, _LARGE, 1280)
)
mobilenet_v3_small = builder(
    "mobilenet_v3_small", "MobileNetV3-Small", MobileNet_V3_Small_Weights, partial(_mobilenet, _SMALL, 1024)
)
