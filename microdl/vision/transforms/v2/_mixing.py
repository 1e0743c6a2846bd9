"""Transforms of a batch that mix each picture, and its label, with the one before it."""

import math
from collections.abc import Callable
from typing import Any

from microdl._errors import DTypeError, ShapeError
from microdl._tensor import Tensor
from microdl._tree import leaves_of, rebuilt
from microdl.nn.functional import one_hot
from microdl.utils.data._seeding import numpy_generator
from microdl.vision import tv_tensors
from microdl.vision.transforms._draws import standing_for
from microdl.vision.transforms.v2._samples import Transform, is_plain_tensor


class _Mixing(Transform):
    """`make_params` gives the "share" that each sample keeps of itself."""

    def __init__(
        self, *, alpha: float = 1.0, num_classes: int | None = None, labels_getter: str | Callable[..., Any] = "default"
    ) -> None:
        super().__init__()
        if not alpha > 0 or not (labels_getter == "default" or callable(labels_getter)):
            wanted = "a positive alpha, and 'default' or a function as labels_getter"
            raise ValueError(f"{type(self).__name__} needs {wanted}, got {alpha} and {labels_getter!r}")
        self.alpha = alpha
        self.num_classes = num_classes
        self.labels_getter = labels_getter

    def forward(self, *inputs: Any) -> Any:
        sample = inputs[0] if len(inputs) == 1 else inputs
        labels = self.labels_getter(sample) if callable(self.labels_getter) else _labels_in(sample)
        shares = self._shares(labels)
        leaves = leaves_of(sample)
        places = self._places_of_images([None if leaf is labels else leaf for leaf in leaves])
        for image in (leaves[place] for place in places):
            if isinstance(image, tv_tensors.Mask) or not isinstance(image, Tensor):
                raise DTypeError(f"{type(self).__name__} mixes batches of pictures, got a {type(image).__name__}")
            if image.ndim != 4 or len(image) != len(shares):
                wanted = f"a batch ({len(shares)}, C, H, W), after the DataLoader or in its collate_fn"
                raise ShapeError(f"{type(self).__name__} needs {wanted}, got shape {tuple(image.shape)}")
        params = self.make_params([leaves[place] for place in places])
        for place in places:
            leaves[place] = tv_tensors.wrap(self.transform(leaves[place], params), like=leaves[place])
        return rebuilt(sample, [_blend(shares, params["share"]) if leaf is labels else leaf for leaf in leaves])

    def _shares(self, labels: Any) -> Tensor:
        """Each sample's share of each class, (N, classes)."""
        name = type(self).__name__
        if not isinstance(labels, Tensor) or labels.ndim not in (1, 2):
            found = f"shape {tuple(labels.shape)}" if isinstance(labels, Tensor) else type(labels).__name__
            raise ShapeError(f"{name} needs a batch's labels, (N,) or (N, classes), got {found}; see labels_getter")
        if labels.ndim == 1:
            if self.num_classes is None:
                raise ValueError(f"{name} needs num_classes for labels that are class numbers")
            labels = one_hot(labels, self.num_classes)
        if self.num_classes not in (None, labels.shape[1]):
            raise ShapeError(f"{name} has num_classes={self.num_classes}, got labels of shape {tuple(labels.shape)}")
        return labels if labels.dtype.is_floating_point else labels.float()

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        return {"share": float(numpy_generator().beta(self.alpha, self.alpha))}


class MixUp(_Mixing):
    """Blend pairs of a batch's float pictures, and their labels, in shares drawn from Beta(alpha, alpha).

    Labels come back as (N, num_classes), which `cross_entropy` takes. They are the second input, or the entry of a
    dict with "label" in its key, unless `labels_getter` finds them. (Zhang et al., 2017)
    """

    def transform(self, inpt: Tensor, params: dict[str, Any]) -> Tensor:
        if not inpt.dtype.is_floating_point:
            raise DTypeError(
                f"MixUp needs float pictures, got {inpt.dtype}; put ToDtype(float32, scale=True) before it"
            )
        return _blend(inpt, params["share"])


class CutMix(_Mixing):
    """Paste a rectangle of another picture into each of a batch, and blend their labels by area (Yun et al., 2019).

    The arguments are those of `MixUp`.
    """

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        half_side = math.sqrt(1 - super().make_params(flat_inputs)["share"]) / 2
        spans, area = [], 1.0
        for length in standing_for(self, flat_inputs).shape[-2:]:
            middle, reach = int(numpy_generator().integers(length)), int(half_side * length)
            spans.append(slice(max(middle - reach, 0), min(middle + reach, length)))
            area *= (spans[-1].stop - spans[-1].start) / length
        return {"box": (..., *spans), "share": 1 - area}

    def transform(self, inpt: Tensor, params: dict[str, Any]) -> Tensor:
        result = inpt.clone()
        result[params["box"]] = inpt[params["box"]].roll(1, 0)
        return result


def _blend(batch: Tensor, share: float) -> Tensor:
    return batch * share + batch.roll(1, 0) * (1 - share)


def _labels_in(sample: Any) -> Any:
    if isinstance(sample, tuple | list) and len(sample) > 1:
        sample = sample[1]
    if not isinstance(sample, dict):
        return sample if is_plain_tensor(sample) else None
    keys = sorted((key for key in sample if "label" in str(key).lower()), key=lambda key: str(key).lower() != "labels")
    return sample[keys[0]] if keys else None
