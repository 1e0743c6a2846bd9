"""What happens around `Module.forward`: hooks, and naming the layer in which an error arose."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from microdl._engine.state import state
from microdl._ops.history import RemovableHandle

if TYPE_CHECKING:
    from microdl.nn.modules.module import Module

Hooks = dict[Any, Any]

# A module's tables, under PyTorch's names. Each maps a hook's number to the hook, or to True where it is an option.
HOOK_TABLES = (
    "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called", "_backward_pre_hooks", "_backward_hooks", "_state_dict_pre_hooks",
    "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks",
)  # fmt: skip
_numbers = itertools.count()


class HookHandle(RemovableHandle):
    """A hook's number, `id`, and the tables in which it stands."""

    def __init__(self, hooks_dict: Hooks, *, extra_dict: Hooks | list[Hooks] | None = None) -> None:
        self._tables = [hooks_dict, *([extra_dict] if isinstance(extra_dict, dict) else extra_dict or [])]
        self.id = next(number for number in _numbers if number not in hooks_dict)  # a pickle brings its own numbers

    def remove(self) -> None:
        """Unregister the hook."""
        for table in self._tables:
            table.pop(self.id, None)


def add_hook(hooks: Hooks, hook: Callable[..., Any], prepend: bool = False, *options: tuple[Hooks, bool]) -> HookHandle:
    """Enter a hook in its table, and in the table of each option that is on."""
    earlier, chosen = list(hooks) if prepend else [], [table for table, on in options if on]
    handle = HookHandle(hooks, extra_dict=chosen)
    hooks[handle.id] = hook
    for table in chosen:
        table[handle.id] = True
    for key in earlier:
        hooks[key] = hooks.pop(key)
    return handle


class Hook(NamedTuple):
    """A hook with its options, as pickles from microdl 0.1 hold it."""

    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False


def locate(error: Exception, module: Module) -> None:
    """Put the failing layer's path, as seen from `module`, at the front of the message of an error passing through."""
    plain = len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]
    inner, old_path = vars(error).get("_layer", (None, ""))
    step = next((name for name, each in module.named_modules() if id(each) == inner), None)
    path = "" if step is None else ".".join(filter(None, (step, old_path)))
    vars(error)["_layer"] = id(module), path
    if path == old_path:
        return
    if plain:
        message = error.args[0].removeprefix(f"{old_path}: ")
        error.args = (f"{path}: {message}" if path else message,)
    else:  # its arguments mean something, as a KeyError's do
        notes = [note for note in getattr(error, "__notes__", ()) if note != f"in layer {old_path}"]
        error.__notes__ = [*notes, f"in layer {path}"] if path else notes


def call_with_hooks(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the pre-hooks, `forward` and the hooks, and arrange for the backward hooks to run."""
    output, waiting = None, list(module._forward_hooks.items())
    try:
        for key, hook in list(module._forward_pre_hooks.items()):
            if key in module._forward_pre_hooks_with_kwargs:
                args, kwargs = hook(module, args, kwargs) or (args, kwargs)
            elif (changed := hook(module, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        watch = None
        if state.grad_enabled and (module._backward_hooks or module._backward_pre_hooks):
            from microdl.nn.modules._backward_hooks import BackwardWatch

            watch = BackwardWatch(module)
        given, args = args, watch.inputs(args) if watch else args
        output = module.forward(*args, **kwargs)
        waiting = list(module._forward_hooks.items())
        while waiting:
            key, hook = waiting.pop(0)
            output = _after(key, hook, module, args, kwargs, output)
    except Exception:
        for key, hook in waiting:
            if key in module._forward_hooks_always_called:
                _after(key, hook, module, args, kwargs, output)
        raise
    if watch is None:
        return output
    for original, copy in zip(given, args, strict=True):
        if copy is not original and copy._version:  # an in-place layer meant to change the original
            original.copy_(copy)
    return watch.outputs(output)


def _after(key: Any, hook: Callable[..., Any], module: Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    with_kwargs = key in module._forward_hooks_with_kwargs
    changed = hook(module, args, kwargs, output) if with_kwargs else hook(module, args, output)
    return output if changed is None else changed
