"""Image classifiers. Names and `state_dict` keys are torchvision's, and `weights=` downloads its published weights."""

# isort: off
from microdl._errors import explain_missing_names
from microdl.vision.models._weights import Weights, WeightsEnum
from microdl.vision.models.mobilenetv3 import (
    MobileNet_V3_Large_Weights, MobileNet_V3_Small_Weights, MobileNetV3, mobilenet_v3_large, mobilenet_v3_small,
)  # fmt: skip
from microdl.vision.models.resnet import (
    BasicBlock, Bottleneck, ResNet, ResNet18_Weights, ResNet34_Weights, ResNet50_Weights, resnet9, resnet18, resnet34,
    resnet50,
)  # fmt: skip
from microdl.vision.models.resnet import _Residual, _Scale  # noqa: F401  (pickles of a resnet9 look for them here)
from microdl.vision.models.vgg import (
    VGG, VGG11_BN_Weights, VGG11_Weights, VGG13_BN_Weights, VGG13_Weights, VGG16_BN_Weights, VGG16_Weights,
    VGG19_BN_Weights, VGG19_Weights, vgg11, vgg11_bn, vgg13, vgg13_bn, vgg16, vgg16_bn, vgg19, vgg19_bn,
)  # fmt: skip

__all__ = [
    "VGG", "BasicBlock", "Bottleneck", "MobileNetV3", "MobileNet_V3_Large_Weights", "MobileNet_V3_Small_Weights",
    "ResNet", "ResNet18_Weights", "ResNet34_Weights", "ResNet50_Weights", "VGG11_BN_Weights", "VGG11_Weights",
    "VGG13_BN_Weights", "VGG13_Weights", "VGG16_BN_Weights", "VGG16_Weights", "VGG19_BN_Weights", "VGG19_Weights",
    "Weights", "WeightsEnum", "mobilenet_v3_large", "mobilenet_v3_small", "resnet9", "resnet18", "resnet34", "resnet50",
    "vgg11", "vgg11_bn", "vgg13", "vgg13_bn", "vgg16", "vgg16_bn", "vgg19", "vgg19_bn",
]  # fmt: skip
explain_missing_names(__name__)
