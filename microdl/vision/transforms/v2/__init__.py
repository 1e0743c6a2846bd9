"""The transforms for whole samples: a call such as `transform(picture, mask)` uses one random draw for both."""

from microdl.vision.transforms import _choosing, _colouring, _fixed, _random, _warping
from microdl.vision.transforms._batch import Compose
from microdl.vision.transforms._choosing import RandomApply, RandomChoice, RandomOrder
from microdl.vision.transforms.functional import InterpolationMode
from microdl.vision.transforms.v2 import functional
from microdl.vision.transforms.v2._mixing import CutMix, MixUp
from microdl.vision.transforms.v2._samples import (
    Identity,
    Lambda,
    PILToTensor,
    ToDtype,
    ToImage,
    ToPILImage,
    ToPureTensor,
    ToTensor,
    Transform,
    for_samples,
)

RandAugment = for_samples(_choosing.RandAugment)
TrivialAugmentWide = for_samples(_choosing.TrivialAugmentWide)
ColorJitter = for_samples(_colouring.ColorJitter)
GaussianBlur = for_samples(_colouring.GaussianBlur)
RandomAdjustSharpness = for_samples(_colouring.RandomAdjustSharpness)
RandomAutocontrast = for_samples(_colouring.RandomAutocontrast)
RandomEqualize = for_samples(_colouring.RandomEqualize)
RandomGrayscale = for_samples(_colouring.RandomGrayscale)
RandomInvert = for_samples(_colouring.RandomInvert)
RandomPosterize = for_samples(_colouring.RandomPosterize)
RandomSolarize = for_samples(_colouring.RandomSolarize)
CenterCrop = for_samples(_fixed.CenterCrop)
ConvertImageDtype = for_samples(_fixed.ConvertImageDtype)
FiveCrop = for_samples(_fixed.FiveCrop)
Grayscale = for_samples(_fixed.Grayscale)
Normalize = for_samples(_fixed.Normalize)
Pad = for_samples(_fixed.Pad)
Resize = for_samples(_fixed.Resize)
TenCrop = for_samples(_fixed.TenCrop)
RandomCrop = for_samples(_random.RandomCrop)
RandomErasing = for_samples(_random.RandomErasing)
RandomHorizontalFlip = for_samples(_random.RandomHorizontalFlip)
RandomResizedCrop = for_samples(_random.RandomResizedCrop)
RandomVerticalFlip = for_samples(_random.RandomVerticalFlip)
RandomAffine = for_samples(_warping.RandomAffine)
RandomPerspective = for_samples(_warping.RandomPerspective)
RandomRotation = for_samples(_warping.RandomRotation)

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "ConvertImageDtype",
    "CutMix",
    "FiveCrop",
    "GaussianBlur",
    "Grayscale",
    "Identity",
    "InterpolationMode",
    "Lambda",
    "MixUp",
    "Normalize",
    "PILToTensor",
    "Pad",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomOrder",
    "RandomPerspective",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "TenCrop",
    "ToDtype",
    "ToImage",
    "ToPILImage",
    "ToPureTensor",
    "ToTensor",
    "Transform",
    "TrivialAugmentWide",
    "functional",
]
