"""Module: the base class of layers and models."""

from __future__ import annotations

import functools
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from microdl import _dtype
from microdl._device import DeviceLike
from microdl._engine import no_grad, state
from microdl._errors import DTypeError
from microdl._ops.copying import parse_destination, restrided
from microdl._ops.creation import empty_like
from microdl._ops.history import RemovableHandle
from microdl._ops.shared import share
from microdl._tensor import Tensor
from microdl.nn.modules import _loading, _pickles
from microdl.nn.modules._calling import HOOK_TABLES, add_hook, call_with_hooks, locate
from microdl.nn.modules._members import (
    BUFFER,
    CHILD,
    KINDS,
    NOUNS,
    PARAMETER,
    MembersOfKind,
    not_initialized,
    without_mirrors,
)
from microdl.nn.parameter import Buffer, Parameter


class Module:
    """The base class of layers and models.

    A subclass calls `super().__init__()`, assigns its parameters and child modules to attributes, and defines
    `forward`. Calling the module runs `forward` and the hooks.
    """

    _version = 1  # of the layout of this class's entries in a `state_dict`, for `_load_from_state_dict` to read
    _parameters, _buffers, _modules = MembersOfKind(), MembersOfKind(), MembersOfKind()
    _non_persistent_buffers_set: set[str]
    training: bool

    def __init__(self) -> None:
        vars(self).update(training=True, _non_persistent_buffers_set=set(), _is_full_backward_hook=None)
        vars(self).update({table: OrderedDict() for table in HOOK_TABLES})
        for kind in KINDS:
            object.__setattr__(self, kind, {})

    # Calling

    if TYPE_CHECKING:  # subclasses choose their own arguments
        forward: Callable[..., Any]

    else:

        def forward(self, *args, **kwargs):
            """Compute the output. Subclasses define this; callers call the module itself."""
            raise NotImplementedError(f'Module [{type(self).__name__}] is missing the required "forward" function')

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        hooked = self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks
        try:
            if state.observer is not None:
                return state.observer.module(self, args, functools.partial(call_with_hooks, self, args, kwargs))
            return call_with_hooks(self, args, kwargs) if hooked else self.forward(*args, **kwargs)
        except Exception as error:
            locate(error, self)
            raise

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before each `forward`. It may return new arguments."""
        return add_hook(self._forward_pre_hooks, hook, prepend, (self._forward_pre_hooks_with_kwargs, with_kwargs))

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after each `forward`. It may return a new output."""
        options = (self._forward_hooks_with_kwargs, with_kwargs), (self._forward_hooks_always_called, always_call)
        return add_hook(self._forward_hooks, hook, prepend, *options)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_output)` when backward reaches the outputs. It may return a new `grad_output`."""
        return add_hook(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` in backward. It may return a new `grad_input`."""
        self._is_full_backward_hook = True  # for PyTorch, should it unpickle this module
        return add_hook(self._backward_hooks, hook, prepend)

    def register_backward_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """The older name of `register_full_backward_hook`."""
        return self.register_full_backward_hook(hook)

    # Members

    def __getattr__(self, name: str) -> Any:
        attributes = vars(self)
        if _pickles.upgrade(attributes):  # a subclass's own `__setstate__` left that undone
            return getattr(self, name)
        if kind := _kind_of(self, name):  # only a call from a subclass gets here: members are attributes too
            return attributes[kind][name]
        if name in HOOK_TABLES and CHILD not in attributes:
            raise not_initialized(self)
        return object.__getattribute__(self, name)  # raises Python's own error, or the one from inside a property

    def __setattr__(self, name: str, value: Any) -> None:
        kind = _kind_of(self, name)
        if isinstance(value, Parameter) or kind == PARAMETER:
            self._register(PARAMETER, name, value)
        elif isinstance(value, Module) or kind == CHILD:
            self._register(CHILD, name, value)
        elif isinstance(value, Buffer):
            self._register(BUFFER, name, value, value.persistent)
        elif kind == BUFFER:
            self._register(BUFFER, name, value, name not in self._non_persistent_buffers_set)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if kind := _kind_of(self, name):
            del getattr(self, kind)[name]
            self._non_persistent_buffers_set.discard(name)
        else:
            super().__delattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return without_mirrors(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _pickles.upgrade(vars(self))
        for kind in KINDS:
            getattr(self, kind, None)  # which mirrors the members

    def _register(self, kind: str, name: str, member: Any, persistent: bool = True, replace: bool = True) -> None:
        members, expected = getattr(self, kind), {PARAMETER: Parameter, BUFFER: Tensor, CHILD: Module}[kind]
        if not isinstance(name, str):
            raise TypeError(f"the name of a {NOUNS[kind]} must be a string, got {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"the name of a {NOUNS[kind]} cannot be empty or contain '.', got {name!r}")
        if member is not None and not isinstance(member, expected):
            found = type(member).__name__
            raise TypeError(f"cannot assign {found} as {NOUNS[kind]} {name!r} ({expected.__name__} or None expected)")
        if not replace and name not in members and hasattr(self, name):
            raise KeyError(f"attribute {name!r} already exists")
        if (former := _kind_of(self, name)) and former != kind:
            del getattr(self, former)[name]
        members[name] = member
        (self._non_persistent_buffers_set.discard if persistent else self._non_persistent_buffers_set.add)(name)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter. None reserves the name."""
        self._register(PARAMETER, name, param, replace=False)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module but is not learned. A persistent one is in the `state_dict`."""
        self._register(BUFFER, name, tensor, persistent, replace=False)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a child."""
        self._register(CHILD, name, module, replace=False)

    register_module = add_module

    def _get(self, kind: str, target: str) -> Any:
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        if (member := getattr(owner, kind).get(name)) is None:
            raise AttributeError(f"{type(owner).__name__} has no {NOUNS[kind]} {name!r}, on the way to {target!r}")
        return member

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path such as "layer1.0.conv1"."""
        return self._get(CHILD, target) if target else self

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put a module at a dotted path. With `strict`, one must be there already."""
        if strict:
            self.get_submodule(target)
        path, _, name = target.rpartition(".")
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        return self._get(PARAMETER, target)

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        return self._get(BUFFER, target)

    # Walking the tree

    def _own(self, kind: str) -> list[tuple[str, Any]]:
        return [(name, member) for name, member in getattr(self, kind).items() if member is not None]

    def _persistent(self) -> list[tuple[str, Any]]:
        tensors = self._own(PARAMETER) + self._own(BUFFER)
        return [(name, tensor) for name, tensor in tensors if name not in self._non_persistent_buffers_set]

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it, parents first, each with its path."""
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            for name, child in self._own(CHILD):
                yield from child.named_modules(memo, _join(prefix, name), remove_duplicate)

    def _named(self, kind: str, prefix: str, recurse: bool, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]:
            for name, member in module._own(kind):
                if not (remove_duplicate and id(member) in seen):
                    seen.add(id(member))
                    yield _join(path, name), member

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Each parameter with its path."""
        return self._named(PARAMETER, prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Each buffer with its path."""
        return self._named(BUFFER, prefix, recurse, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Each direct child with its name."""
        return self._named(CHILD, "", recurse=False, remove_duplicate=True)

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        """This module and all below it, parents first."""
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once, however many layers share it."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Each buffer."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def children(self) -> Iterator[Module]:
        """Each direct child."""
        return (child for _, child in self.named_children())

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Switch dropout, batch norm and the like to their training behaviour, or with False out of it."""
        if not isinstance(mode, bool):
            raise ValueError(f"train needs True or False, got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Thaw or freeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients of the parameters, or fill them with zeros."""
        for parameter in self.parameters():
            gradient = parameter.grad
            parameter.grad = None if set_to_none or gradient is None else gradient.detach_().zero_()

    # Devices and types

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert every tensor. Parameters keep their identity, so an optimizer that holds them still works."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        with no_grad():
            for _, parameter in self._own(PARAMETER):
                if (converted := fn(parameter)) is not parameter:
                    gradient, parameter.grad = parameter.grad, None
                    parameter.data = converted
                    parameter.grad = None if gradient is None else fn(gradient)
        self._buffers.update((name, fn(buffer)) for name, buffer in self._own(BUFFER))
        return self

    def to(
        self, *args: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False, memory_format: Any = None
    ) -> Self:
        """Move to a device, convert the floating-point tensors to a dtype, or give the 4-D and 5-D ones a format."""
        device, dtype = parse_destination(*args, device=device, dtype=dtype)
        if dtype is not None and not dtype.is_floating_point:
            raise DTypeError(f"Module.to needs a floating-point dtype, got {dtype}")

        def convert(tensor: Tensor) -> Tensor:
            tensor = tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)
            return tensor if memory_format is None or tensor.ndim not in (4, 5) else restrided(tensor, memory_format)

        return self._apply(convert)

    def to_empty(self, *, device: DeviceLike | None, recurse: bool = True) -> Self:
        """Move to a device without copying any values, as a model built on "meta" must."""
        return self._apply(lambda each: empty_like(each, device=each.device if device is None else device), recurse)

    def type(self, dst_type: Any) -> Self:
        """Convert every tensor, those of integers too."""
        return self._apply(lambda each: each.type(dst_type))

    def cpu(self) -> Self:
        """Move to the CPU."""
        return self.to("cpu")

    def cuda(self, device: DeviceLike | None = None) -> Self:
        """Move to a GPU."""
        return self.to("cuda" if device is None else device)

    def float(self) -> Self:
        """Convert to float32."""
        return self.to(_dtype.float32)

    def double(self) -> Self:
        """Convert to float64."""
        return self.to(_dtype.float64)

    def half(self) -> Self:
        """Convert to float16."""
        return self.to(_dtype.float16)

    def bfloat16(self) -> Self:
        """Convert to bfloat16."""
        return self.to(_dtype.bfloat16)

    def share_memory(self) -> Self:
        """Move the parameters and buffers to memory that child processes share, to train them together."""
        share([*self.parameters(), *self.buffers()])
        return self

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Accepted for PyTorch's sake; it has no effect."""

    # State

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and persistent buffers by path. They share memory with the live tensors."""
        if destination is None:
            destination = OrderedDict()
            vars(destination)["_metadata"] = OrderedDict()
        metadata = getattr(destination, "_metadata", {})[prefix[:-1]] = {"version": self._version}
        for hook in list(self._state_dict_pre_hooks.values()):
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._own(CHILD):
            child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in list(self._state_dict_hooks.values()):
            if (changed := hook(self, destination, prefix, metadata)) is not None:
                destination = changed
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _loading.IncompatibleKeys:
        """Copy in the values of a `state_dict`, or with `assign` take its tensors. If it raises, nothing has changed.

        Unless `strict`, missing and unexpected keys are only reported.
        """
        return _loading.load(self, state_dict, strict, assign)

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before this module's entries are added to a `state_dict`."""
        return add_hook(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)` once they and its children's are, to edit them."""
        return add_hook(self._state_dict_hooks, hook)

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, ...)` before loading, with `_load_from_state_dict`'s arguments."""
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def _register_load_state_dict_pre_hook(
        self, hook: Callable[..., Any], with_module: bool = False
    ) -> RemovableHandle:
        return add_hook(self._load_state_dict_pre_hooks, _loading._WrappedHook(hook, self if with_module else None))

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` once this module and its children are loaded. It may edit the keys."""
        return add_hook(self._load_state_dict_post_hooks, hook)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._persistent():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if hasattr(type(self), "get_extra_state"):
            destination[prefix + _loading.EXTRA_STATE] = self.get_extra_state()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Copy in this module's own entries. Subclasses override it, to convert those of an older `_version`."""
        arguments = state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        for hook in list(self._load_state_dict_pre_hooks.values()):
            hook(*arguments)
        _loading.load_own(self, *arguments)

    # Printing

    def extra_repr(self) -> str:
        """The options to show when the module is printed."""
        return ""

    def _get_name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        name, options = self._get_name(), self.extra_repr()
        if not self._modules and "\n" not in options:
            return f"{name}({options})"
        lines = [*options.splitlines(), *(f"({key}): {child!r}" for key, child in self._modules.items())]
        return "\n".join([f"{name}(", *(textwrap.indent(line, "  ") for line in lines), ")"])


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _kind_of(module: Module, name: str) -> str | None:
    attributes = module.__dict__
    for kind in KINDS:
        if name in attributes.get(kind, ()):
            return kind
    return None
