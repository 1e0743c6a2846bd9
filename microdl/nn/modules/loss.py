"""Losses as layers. Each formula is given with its function in `nn.functional`."""

from __future__ import annotations

from typing import Any

from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn.functional._loss import reduction_of
from microdl.nn.modules.utils import _Wrapper


class _Loss(_Wrapper):
    """The base of the losses."""

    def __init__(self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean") -> None:
        super().__init__()
        self._keep(reduction=reduction_of(size_average, reduce, reduction))

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._function(input, target, **self._options())

    def extra_repr(self) -> str:
        return ""


class _WeightedLoss(_Loss):
    """The base of the losses with a `weight`, which is a buffer."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.register_buffer("weight", None)
        self._keep(weight=weight)


class _PairLoss(_Loss):
    def __init__(
        self, margin: float = 0.0, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._keep(margin=margin)

    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        return self._function(input1, input2, target, **self._options())


class MSELoss(_Loss, function=F.mse_loss):
    """The squared error."""


class L1Loss(_Loss, function=F.l1_loss):
    """The absolute error."""


class SmoothL1Loss(_Loss, function=F.smooth_l1_loss):
    """The absolute error, rounded into a parabola below `beta`."""

    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean", beta: float = 1.0
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._keep(beta=beta)


class HuberLoss(_Loss, function=F.huber_loss):
    """Half the squared error up to an error of `delta`, and a straight line beyond."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self._keep(delta=delta)


class NLLLoss(_WeightedLoss, function=F.nll_loss):
    """The negative log-likelihood of class indices (N, ...) under log-probabilities (N, C, ...)."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self._keep(ignore_index=ignore_index)


class CrossEntropyLoss(_WeightedLoss, function=F.cross_entropy):
    """The cross-entropy between raw scores (N, C, ...) and class indices (N, ...) or probabilities (N, C, ...)."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self._keep(ignore_index=ignore_index, label_smoothing=label_smoothing)


class BCELoss(_WeightedLoss, function=F.binary_cross_entropy):
    """The binary cross-entropy between probabilities and targets of the same shape."""


class BCEWithLogitsLoss(_WeightedLoss, function=F.binary_cross_entropy_with_logits):
    """The binary cross-entropy between raw scores and targets of the same shape."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.register_buffer("pos_weight", None)
        self._keep(pos_weight=pos_weight)


class KLDivLoss(_Loss, function=F.kl_div):
    """The Kullback-Leibler divergence of log-probabilities from a target, with `reduction="batchmean"`."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._keep(log_target=log_target)


class SoftMarginLoss(_Loss, function=F.soft_margin_loss):
    """The logistic loss, for targets of 1 and -1."""


class MultiLabelSoftMarginLoss(_WeightedLoss, function=F.multilabel_soft_margin_loss):
    """BCEWithLogitsLoss, averaged over the classes of each sample."""


class MarginRankingLoss(_PairLoss, function=F.margin_ranking_loss):
    """Asks the first input to lead by `margin` where the target is 1, and the second where it is -1."""


class CosineEmbeddingLoss(_PairLoss, function=F.cosine_embedding_loss):
    """Asks two vectors to point the same way where the target is 1, and apart where it is -1."""


class TripletMarginLoss(_Loss, function=F.triplet_margin_loss):
    """Asks an anchor to be nearer to a positive than to a negative, by `margin`."""

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._keep(margin=margin, p=p, eps=eps, swap=swap)

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:  # type: ignore[override]
        return self._function(anchor, positive, negative, **self._options())


class PoissonNLLLoss(_Loss, function=F.poisson_nll_loss):
    """The negative log-likelihood of counts, given their predicted rates or, with `log_input`, the logarithms."""

    def __init__(
        self, log_input: bool = True, full: bool = False, size_average: bool | None = None, eps: float = 1e-8,
        reduce: bool | None = None, reduction: str = "mean",
    ) -> None:  # fmt: skip
        super().__init__(size_average, reduce, reduction)
        self._keep(log_input=log_input, full=full, eps=eps)


class GaussianNLLLoss(_Loss, function=F.gaussian_nll_loss):
    """The negative log-likelihood of targets, given their predicted means and variances."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self._keep(full=full, eps=eps)

    def forward(self, input: Tensor, target: Tensor, var: Tensor | float) -> Tensor:  # type: ignore[override]
        return self._function(input, target, var, **self._options())


class CTCLoss(_Loss, function=F.ctc_loss):
    """The loss of reading a sequence of labels, such as a line of text, when their positions are not known."""

    def __init__(self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False) -> None:
        super().__init__(reduction=reduction)
        self._keep(blank=blank, zero_infinity=zero_infinity)

    def forward(  # type: ignore[override]
        self, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any
    ) -> Tensor:
        return self._function(log_probs, targets, input_lengths, target_lengths, **self._options())
