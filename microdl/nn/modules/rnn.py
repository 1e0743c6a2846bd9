"""Recurrent layers. Each kind is one formula for a step, which its cell takes once and its layer takes in a loop."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from microdl._device import DeviceLike
from microdl._dtype import dtype as DType
from microdl._errors import ShapeError
from microdl._ops.creation import empty
from microdl._ops.join import cat, stack
from microdl._ops.recurrent import lstm_step, lstm_sweep
from microdl._size import Shape, integers
from microdl._tensor import Tensor
from microdl.nn import functional as F
from microdl.nn import init
from microdl.nn.functional._dropout import check_probability
from microdl.nn.functional._variants import check_rank
from microdl.nn.modules.module import Module
from microdl.nn.parameter import Parameter
from microdl.nn.utils.rnn import PackedSequence, restore_order

State = tuple[Tensor, ...]  # (h,), or an LSTM's (h, c)
_SWEPT_STEPS = 64  # in one op, whose history is wasted where there is no backward


def _gru_step(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> State:
    sizes = [2 * hidden.size(-1), hidden.size(-1)]
    (gates, fresh), (more_gates, recalled) = from_input.split(sizes, -1), from_hidden.split(sizes, -1)
    reset, keep = (gates + more_gates).sigmoid().chunk(2, -1)
    return (fresh.addcmul(reset, recalled).tanh().lerp(hidden, keep),)


def _lstm_in_sweeps(scores: Tensor, direction: int, state: State, weight: Tensor) -> tuple[Tensor, State]:
    """The output and the final state of one layer in one direction."""
    hiddens = []
    for stretch in (scores if direction == 1 else scores.flip(0)).split(_SWEPT_STEPS):
        swept = lstm_sweep(stretch, *state, weight)
        state = swept[-2], swept[-1]
        hiddens.append(swept[:-1])
    output = cat(hiddens)
    return (output if direction == 1 else output.flip(0)), state


class _Kind(NamedTuple):
    gates: int  # the weights have this many times hidden_size rows
    step: Callable[..., State]  # from W_ih x + b_ih, W_hh h + b_hh and the state, to the next state


_KINDS = {
    "RNN_TANH": _Kind(1, lambda from_input, from_hidden, hidden: ((from_input + from_hidden).tanh(),)),
    "RNN_RELU": _Kind(1, lambda from_input, from_hidden, hidden: ((from_input + from_hidden).relu(),)),
    "LSTM": _Kind(4, lambda from_input, from_hidden, hidden, cell: lstm_step(from_input + from_hidden, cell)[:2]),
    "GRU": _Kind(3, _gru_step),
}


def _plain_mode(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ShapeError(f"an RNN needs a nonlinearity of 'tanh' or 'relu', got {nonlinearity!r}")
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Module):
    """What the cells and the layers share."""

    def _add_weights(self, suffix: str, inputs: int, gates: int, projection: int = 0, **factory: Any) -> list[str]:
        """Add the parameters of one layer and direction, and return their names."""
        rows = gates * self.hidden_size
        shapes: dict[str, Shape] = {"weight_ih": (rows, inputs), "weight_hh": (rows, projection or self.hidden_size)}
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if projection:
            shapes["weight_hr"] = (projection, self.hidden_size)
        for name, shape in shapes.items():
            setattr(self, name + suffix, Parameter(empty(shape, **factory)))
        return [name + suffix for name in shapes]

    def reset_parameters(self) -> None:
        """Draw every weight and bias uniformly from ±1 / sqrt(hidden_size)."""
        bound = self.hidden_size and self.hidden_size**-0.5
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _first_state(self, input: Tensor, hx: Any, shapes: Sequence[Shape]) -> State:
        """Check the input's features, and that `hx` has a tensor of each of `shapes`. Without one, start at zero."""
        name = type(self).__name__
        if input.size(-1) != self.input_size:
            raise ShapeError(f"{name} needs {self.input_size} features in the last axis, got {tuple(input.shape)}")
        if hx is None:
            return tuple(input.new_zeros(shape) for shape in shapes)
        state = (hx,) if len(shapes) == 1 else tuple(hx)
        found = [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in state]
        if found != list(shapes):
            expected, given = (" and ".join(map(str, each)) for each in (shapes, found))
            raise ShapeError(f"{name} needs a hidden state of {expected} for this input, got {given}")
        return state

    def _describe(self, **defaults: Any) -> str:
        changed = (f"{name}={getattr(self, name)}" for name in defaults if getattr(self, name) != defaults[name])
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


class RNNCellBase(_Recurrent):
    """The base of the cells, which take one step: from an input ([N,] input_size) and a state to the next state."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool, num_chunks: int, device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_weights("", input_size, num_chunks, device=device, dtype=dtype)
        for name in () if bias else ("bias_ih", "bias_hh"):
            self.register_parameter(name, None)
        self.reset_parameters()

    def _step(self, mode: str, input: Tensor, hx: Any) -> State:
        check_rank(type(self).__name__, input, 1, 2)
        state = self._first_state(input, hx, [(*input.shape[:-1], self.hidden_size)] * (2 if mode == "LSTM" else 1))
        from_input = F.linear(input, self.weight_ih, self.bias_ih)
        return _KINDS[mode].step(from_input, F.linear(state[0], self.weight_hh, self.bias_hh), *state)

    def extra_repr(self) -> str:
        return self._describe(bias=True)


class RNNCell(RNNCellBase):
    """One step of an `RNN`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh",
        device: DeviceLike | None = None, dtype: DType | None = None,
    ) -> None:  # fmt: skip
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._step(_plain_mode(self.nonlinearity), input, hx)[0]

    def extra_repr(self) -> str:
        return self._describe(bias=True, nonlinearity="tanh")


class LSTMCell(RNNCellBase):
    """One step of an `LSTM`. The state is a pair (h, c)."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:  # fmt: skip
        super().__init__(input_size, hidden_size, bias, 4, device, dtype)

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        return self._step("LSTM", input, hx)


class GRUCell(RNNCellBase):
    """One step of a `GRU`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:  # fmt: skip
        super().__init__(input_size, hidden_size, bias, 3, device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._step("GRU", input, hx)[0]


class RNNBase(_Recurrent):
    """The base of the layers, which return the last layer's h at every step, and the final state.

    The input is (T, [N,] input_size), or (N, T, input_size) if `batch_first`, or a `PackedSequence`. A state is
    (layers * directions, [N,] size) in every case. `dropout` acts between layers.
    """

    def __init__(
        self, mode: str, input_size: int, hidden_size: int, num_layers: int = 1, bias: bool = True,
        batch_first: bool = False, dropout: float = 0.0, bidirectional: bool = False, proj_size: int = 0,
        device: DeviceLike | None = None, dtype: DType | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        name = type(self).__name__
        if mode not in _KINDS:
            raise ShapeError(f"{name} needs a mode among {', '.join(_KINDS)}, got {mode!r}")
        if min(sizes := integers(name, (input_size, hidden_size, num_layers))) < 1:
            raise ShapeError(f"{name} needs a positive input_size, hidden_size and num_layers, got {sizes}")
        if not 0 <= proj_size < (hidden_size if mode == "LSTM" else 1):
            raise ShapeError(f"only an LSTM takes a proj_size, from 0 to below its hidden_size; {name} got {proj_size}")
        if not isinstance(bias, bool) or not isinstance(batch_first, bool) or isinstance(dropout, bool):
            found = f"bias={bias!r}, batch_first={batch_first!r} and dropout={dropout!r}"
            raise TypeError(f"{name} needs bools for bias and batch_first and a number for dropout, got {found}")
        check_probability(dropout)
        if dropout and num_layers == 1:
            warnings.warn(f"{name}'s dropout acts between layers, so with one layer it has no effect", stacklevel=3)
        self.mode, self.input_size, self.hidden_size, self.num_layers = mode, *sizes
        self.bias, self.batch_first, self.dropout = bias, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        self._all_weights: list[list[str]] = []
        directions, factory = ("", "_reverse") if bidirectional else ("",), {"device": device, "dtype": dtype}
        for layer in range(num_layers):
            inputs = len(directions) * (proj_size or hidden_size) if layer else input_size
            for direction in directions:
                names = self._add_weights(f"_l{layer}{direction}", inputs, _KINDS[mode].gates, proj_size, **factory)
                self._all_weights.append(names)
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The weights and biases of each layer and direction."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def flatten_parameters(self) -> None:
        """Accepted for PyTorch's sake; it has no effect."""

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        output: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            check_rank(type(self).__name__, input.data, 2)
            sizes, order = input.batch_sizes.tolist(), input.sorted_indices
            state = self._first_state(input.data, hx, self._state_shapes(sizes[0]))
            state = state if order is None else tuple(part.index_select(1, order) for part in state)
            data, state = self._layers(input.data, state, lambda whole: whole.split(sizes), cat)
            output, state = input._replace(data=data), tuple(restore_order(part, input, 1) for part in state)
        else:
            check_rank(type(self).__name__, input, 2, 3)
            swapped = self.batch_first and input.ndim == 3
            steps = input.transpose(0, 1) if swapped else input
            if not len(steps):
                raise ShapeError(f"{type(self).__name__} needs at least one step, got an input {tuple(input.shape)}")
            state = self._first_state(input, hx, self._state_shapes(*steps.shape[1:-1]))
            output, state = self._layers(steps, state, Tensor.unbind, stack)
            output = output.transpose(0, 1) if swapped else output
        return output, state if self.mode == "LSTM" else state[0]

    def _state_shapes(self, *batch: int) -> list[Shape]:
        sizes = (self.proj_size or self.hidden_size, self.hidden_size) if self.mode == "LSTM" else (self.hidden_size,)
        return [(len(self._all_weights), *batch, size) for size in sizes]

    def _layers(
        self, data: Tensor, start: State, split: Callable[[Tensor], Sequence[Tensor]], join: Callable[..., Tensor]
    ) -> tuple[Tensor, State]:
        """Run every layer over `data`, which `split` cuts into steps and `join` puts together again."""
        sweeps, ends = zip(self.all_weights, zip(*start, strict=True), strict=True), []
        for layer in range(self.num_layers):
            data, outputs = F.dropout(data, self.dropout, self.training and layer > 0), []
            for direction in (1, -1) if self.bidirectional else (1,):
                (weight_ih, weight_hh, *rest), state = next(sweeps)
                bias_ih, bias_hh = rest[:2] if self.bias else (None, None)
                is_plain = data.ndim == 3 and not self.proj_size and all(x.dtype is weight_hh.dtype for x in state)
                if self.mode == "LSTM" and is_plain:
                    scores = F.linear(
                        data, weight_ih, None if bias_ih is None or bias_hh is None else bias_ih + bias_hh
                    )
                    output, end = _lstm_in_sweeps(scores, direction, state, weight_hh)
                else:
                    steps = split(F.linear(data, weight_ih, bias_ih))  # one large product serves all the steps
                    weight_hr = rest[-1] if self.proj_size else None
                    hiddens, end = self._sweep(steps[::direction], state, weight_hh, bias_hh, weight_hr)
                    output = join(hiddens[::direction])
                outputs.append(output)
                ends.append(end)
            data = cat(outputs, -1) if self.bidirectional else outputs[0]
        return data, tuple(stack(parts) for parts in zip(*ends, strict=True))

    def _sweep(
        self, steps: Iterable[Tensor], state: State, weight: Tensor, bias: Tensor | None, projection: Tensor | None
    ) -> tuple[list[Tensor], State]:
        """Each step's h, and the final state, of one layer in one direction."""
        advance, hiddens = _KINDS[self.mode].step, []
        for from_input in steps:
            running, resting = len(from_input), None
            if from_input.ndim == 2 and running < len(state[0]):  # the shorter sequences of a packed batch
                state, resting = tuple(part[:running] for part in state), [part[running:] for part in state]
            state = advance(from_input, F.linear(state[0], weight, bias), *state)
            if projection is not None:
                state = F.linear(state[0], projection), *state[1:]
            hiddens.append(state[0])
            if resting is not None:
                state = tuple(cat(parts) for parts in zip(state, resting, strict=True))
        return hiddens, state

    def extra_repr(self) -> str:
        return self._describe(proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False)


class RNN(RNNBase):
    """Elman's network: h = tanh(W_ih x + b_ih + W_hh h + b_hh), or the same with "relu". See `RNNBase` for shapes."""

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, nonlinearity: str = "tanh", bias: bool = True,
        batch_first: bool = False, dropout: float = 0.0, bidirectional: bool = False, device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:  # fmt: skip
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(_plain_mode(nonlinearity), input_size, hidden_size, *options, device=device, dtype=dtype)
        self.nonlinearity = nonlinearity


class LSTM(RNNBase):
    """Long short-term memory: c = f c + i g, then h = o tanh(c). The weights' rows are in the order i, f, g, o.

    The state is a pair (h, c). With a `proj_size`, h is projected down to that size. See `RNNBase` for shapes.
    """

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, bias: bool = True, batch_first: bool = False,
        dropout: float = 0.0, bidirectional: bool = False, proj_size: int = 0, device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:  # fmt: skip
        options = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        super().__init__("LSTM", input_size, hidden_size, *options, device, dtype)


class GRU(RNNBase):
    """Gated recurrent units: h = (1 - z) n + z h, where n = tanh(W_in x + b_in + r (W_hn h + b_hn)).

    The weights' rows are in the order r, z, n. See `RNNBase` for shapes.
    """

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, bias: bool = True, batch_first: bool = False,
        dropout: float = 0.0, bidirectional: bool = False, device: DeviceLike | None = None, dtype: DType | None = None,
    ) -> None:  # fmt: skip
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *options, device=device, dtype=dtype)
