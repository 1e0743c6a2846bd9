"""The switches that each thread holds: grad mode, forward-mode levels and the observers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from microdl._engine.graph import Node
    from microdl._tensor import Tensor

Result = TypeVar("Result")


class Observer:
    """Watches a computation. Each method wraps one step of it, and calls `proceed` to take that step."""

    plain = False  # whether backward must run the rules, op by op, rather than their native shortcuts

    def op(self, op: Any, args: tuple[Any, ...], proceed: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """An Op or a Mutation is applied."""
        return proceed()

    def node(self, node: Node, proceed: Callable[[], Result]) -> Result:
        """A graph node computes the gradients of its inputs."""
        return proceed()

    def module(self, module: Any, args: tuple[Any, ...], proceed: Callable[[], Result]) -> Result:
        """A Module is called."""
        return proceed()

    def read(self, tensor: Tensor) -> None:
        """A tensor's values are about to leave for Python or NumPy."""


class _Observers(Observer):
    """All the observers in force. The earlier ones wrap the later."""

    def __init__(self, members: tuple[Observer, ...]) -> None:
        self.members, self.plain = members, any(member.plain for member in members)

    def _through(self, step: str, proceed: Callable[[], Result], *subjects: Any) -> Result:
        for member in reversed(self.members):
            proceed = functools.partial(getattr(member, step), *subjects, proceed)
        return proceed()

    def op(self, op: Any, args: tuple[Any, ...], proceed: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        return self._through("op", proceed, op, args)

    def node(self, node: Node, proceed: Callable[[], Result]) -> Result:
        return self._through("node", proceed, node)

    def module(self, module: Any, args: tuple[Any, ...], proceed: Callable[[], Result]) -> Result:
        return self._through("module", proceed, module, args)

    def read(self, tensor: Tensor) -> None:
        for member in self.members:
            member.read(tensor)


class _State(threading.local):
    def __init__(self) -> None:
        self.grad_enabled = True
        self.levels: tuple[int, ...] = ()  # the jvp calls in progress, outermost first
        self.observer: _Observers | None = None
        self.overridable = True  # whether `__torch_function__` is asked
        self.after_backward: list[Callable[[], None]] = []  # for the backward pass in progress


state = _State()


def observers() -> tuple[Observer, ...]:
    """This thread's observers, earliest first."""
    return () if state.observer is None else state.observer.members


def set_observers(members: Iterable[Observer]) -> None:
    """Replace this thread's observers."""
    state.observer = _Observers(members) if (members := tuple(members)) else None


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Add an observer for the length of a `with` block."""
    set_observers((*observers(), observer))
    try:
        yield
    finally:
        set_observers(each for each in observers() if each is not observer)


def new_lock() -> threading.RLock:
    """A lock that a forked child never finds held by a thread that it does not have."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class switched:
    """Set some of this thread's switches for the length of a `with` block."""

    def __init__(self, **values: Any) -> None:
        self._values = values

    def __enter__(self) -> None:
        switches = state.__dict__
        self._previous = {name: switches[name] for name in self._values}
        switches.update(self._values)

    def __exit__(self, *exception: object) -> None:
        state.__dict__.update(self._previous)


def unrecorded() -> switched:
    """A block in which neither mode of differentiation follows the ops."""
    return switched(grad_enabled=False, levels=())


def is_grad_enabled() -> bool:
    """Whether operations in this thread are being recorded for backward."""
    return state.grad_enabled


class _GradMode:
    """A context manager and decorator that holds grad mode at `enabled`."""

    enabled = True

    def __new__(cls, argument: Any = None, **options: Any) -> Any:
        mode = super().__new__(cls)
        return mode(argument) if callable(argument) else mode  # so that `@no_grad` works without brackets

    def __init__(self) -> None:
        self._previous: list[bool] = []

    def __enter__(self) -> None:
        self._previous.append(state.grad_enabled)
        state.grad_enabled = self.enabled

    def __exit__(self, *exception: object) -> None:
        state.grad_enabled = self._previous.pop()

    def __call__(self, function: Callable[..., Result]) -> Callable[..., Result]:
        def call(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            previous, state.grad_enabled = state.grad_enabled, self.enabled
            try:
                return step(*args, **kwargs)
            finally:
                state.grad_enabled = previous

        def plain(*args: Any, **kwargs: Any) -> Any:
            return call(function, *args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            # The mode holds while the generator runs, not while its consumer does.
            steps, sent = function(*args, **kwargs), None
            try:
                while True:
                    sent = yield call(steps.send, sent)  # type: ignore[attr-defined]
            except StopIteration as stop:
                return stop.value

        return functools.wraps(function)(generator if inspect.isgeneratorfunction(function) else plain)


class enable_grad(_GradMode):
    """Record operations for backward, even inside `no_grad`."""


class no_grad(_GradMode):
    """Record nothing for backward, inside a `with` block or a decorated function."""

    enabled = False


class inference_mode(no_grad):
    """The same as `no_grad`, if `mode` is true."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__()
        self.enabled = not mode


class set_grad_enabled(_GradMode):
    """Switch recording on or off at once; in a `with` statement, until the block ends."""

    def __init__(self, mode: bool) -> None:
        self.enabled, self._previous = bool(mode), [state.grad_enabled]
        state.grad_enabled = self.enabled

    def __enter__(self) -> None:
        state.grad_enabled = self.enabled

    def __call__(self, function: Callable[..., Result]) -> Callable[..., Result]:
        self.__exit__()
        return super().__call__(function)
