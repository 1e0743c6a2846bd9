"""Residual networks (He et al., 2015)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from microdl import nn
from microdl._tensor import Tensor
from microdl.vision.models._weights import WeightsEnum, builder, imagenet

NormLayer = Callable[[int], nn.Module]


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2 * dilation, dilation, groups, bias=False)


class _Block(nn.Module):
    """relu(shortcut + body). The body is conv1, bn1, relu, conv2, bn2..., which subclasses supply."""

    expansion = 1

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: NormLayer | None = None,
    ) -> None:
        super().__init__()
        self._build(inplanes, planes, stride, groups, base_width, dilation, norm_layer or nn.BatchNorm2d)
        self.downsample, self.stride = downsample, stride

    def forward(self, x: Tensor) -> Tensor:
        out = self._body(x)
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class BasicBlock(_Block):
    """Two 3x3 convolutions beside a shortcut."""

    def _build(
        self, inplanes: int, planes: int, stride: int, groups: int, base_width: int, dilation: int, norm: NormLayer
    ) -> None:
        if (groups, base_width, dilation) != (1, 64, 1):
            found = f"{groups}, {base_width} and {dilation}"
            raise ValueError(f"BasicBlock needs groups=1, base_width=64 and dilation=1, got {found}")
        self.conv1, self.bn1 = _conv(inplanes, planes, 3, stride), norm(planes)
        self.relu = nn.ReLU(inplace=True)
        self.conv2, self.bn2 = _conv(planes, planes, 3), norm(planes)

    def _body(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))


class Bottleneck(_Block):
    """A 3x3 convolution between two 1x1s that narrow and widen, beside a shortcut. The 3x3 takes the stride."""

    expansion = 4

    def _build(
        self, inplanes: int, planes: int, stride: int, groups: int, base_width: int, dilation: int, norm: NormLayer
    ) -> None:
        width, outputs = planes * base_width // 64 * groups, planes * self.expansion
        self.conv1, self.bn1 = _conv(inplanes, width, 1), norm(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride, groups, dilation), norm(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1), norm(outputs)
        self.relu = nn.ReLU(inplace=True)

    def _body(self, x: Tensor) -> Tensor:
        x = self.relu(self.bn1(self.conv1(x)))
        x = self.relu(self.bn2(self.conv2(x)))
        return self.bn3(self.conv3(x))


class ResNet(nn.Module):
    """A 7x7 stem, four stages of `layers[i]` blocks each, and a linear classifier `fc`."""

    def __init__(
        self,
        block: type[_Block],
        layers: Sequence[int],
        num_classes: int = 1000,
        zero_init_residual: bool = False,
        groups: int = 1,
        width_per_group: int = 64,
        replace_stride_with_dilation: Sequence[bool] | None = None,
        norm_layer: NormLayer | None = None,
    ) -> None:
        super().__init__()
        dilated = (False,) * 3 if replace_stride_with_dilation is None else replace_stride_with_dilation
        if len(layers) != 4 or len(dilated) != 3:
            raise ValueError(f"ResNet needs 4 layers and 3 replace_stride_with_dilation, got {layers} and {dilated}")
        self._norm_layer = norm_layer or nn.BatchNorm2d
        self.inplanes, self.dilation, self.groups, self.base_width = 64, 1, groups, width_per_group
        self.conv1, self.bn1 = _conv(3, 64, 7, stride=2), self._norm_layer(64)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = self._make_layer(block, 64, layers[0])
        self.layer2 = self._make_layer(block, 128, layers[1], 2, dilated[0])
        self.layer3 = self._make_layer(block, 256, layers[2], 2, dilated[1])
        self.layer4 = self._make_layer(block, 512, layers[3], 2, dilated[2])
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d((1, 1)), nn.Linear(self.inplanes, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif zero_init_residual and isinstance(module, _Block):  # each block starts as its shortcut alone
                last = module.bn3 if isinstance(module, Bottleneck) else module.bn2
                if last.weight is not None:
                    nn.init.zeros_(last.weight)

    def _make_layer(
        self, block: type[_Block], planes: int, blocks: int, stride: int = 1, dilate: bool = False
    ) -> nn.Sequential:
        inputs, first_dilation, norm = self.inplanes, self.dilation, self._norm_layer
        outputs = self.inplanes = planes * block.expansion
        if dilate:
            self.dilation, stride = self.dilation * stride, 1
        reshapes = stride != 1 or inputs != outputs
        shortcut = nn.Sequential(_conv(inputs, outputs, 1, stride), norm(outputs)) if reshapes else None
        widths = self.groups, self.base_width
        first = block(inputs, planes, stride, shortcut, *widths, first_dilation, norm)
        return nn.Sequential(
            first, *(block(outputs, planes, 1, None, *widths, self.dilation, norm) for _ in range(1, blocks))
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))


class ResNet18_Weights(WeightsEnum):
    """The published weights of ResNet-18."""

    IMAGENET1K_V1 = DEFAULT = imagenet("resnet18-f37072fd", 11_689_512, 69.758, 89.078)


class ResNet34_Weights(WeightsEnum):
    """The published weights of ResNet-34."""

    IMAGENET1K_V1 = DEFAULT = imagenet("resnet34-b627a593", 21_797_672, 73.314, 91.420)


class ResNet50_Weights(WeightsEnum):
    """The published weights of ResNet-50."""

    IMAGENET1K_V1 = imagenet("resnet50-0676ba61", 25_557_032, 76.130, 92.862)
    IMAGENET1K_V2 = DEFAULT = imagenet("resnet50-11ad3fa6", 25_557_032, 80.858, 95.434, resize_size=232)


resnet18 = builder("resnet18", "ResNet-18", ResNet18_Weights, partial(ResNet, BasicBlock, (2, 2, 2, 2)))
resnet34 = builder("resnet34", "ResNet-34", ResNet34_Weights, partial(ResNet, BasicBlock, (3, 4, 6, 3)))
resnet50 = builder("resnet50", "ResNet-50", ResNet50_Weights, partial(ResNet, Bottleneck, (3, 4, 6, 3)))


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class _Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, input: Tensor) -> Tensor:
        return input * self.factor


def resnet9(num_classes: int = 10, width: int = 64) -> nn.Sequential:
    """David Page's nine-layer network for 32x32 colour images. Its stages have 1, 2, 4 and 8 times `width` channels."""

    def unit(inputs: int, outputs: int, *pool: nn.Module) -> nn.Sequential:
        # Pooling first leaves a quarter of the work for the norm and the activation.
        return nn.Sequential(_conv(inputs, outputs, 3), *pool, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    def residual(channels: int) -> nn.Module:
        return _Residual(unit(channels, channels), unit(channels, channels))

    # Maxima are large, so the scores are scaled down.
    head = nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8 * width, num_classes, bias=False), _Scale(1 / 8)
    stages = {
        "stem": unit(3, width),
        "layer1": nn.Sequential(unit(width, 2 * width, nn.MaxPool2d(2)), residual(2 * width)),
        "layer2": unit(2 * width, 4 * width, nn.MaxPool2d(2)),
        "layer3": nn.Sequential(unit(4 * width, 8 * width, nn.MaxPool2d(2)), residual(8 * width)),
        "head": nn.Sequential(*head),
    }
    return nn.Sequential(stages)
