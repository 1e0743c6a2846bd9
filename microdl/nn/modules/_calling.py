"""What happens around `Module.forward`: hooks, and naming the layer in which an error arose."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from microdl._engine.state import state

if TYPE_CHECKING:
    from microdl.nn.modules.module import Module


class Hook(NamedTuple):
    """A user's function and how it wants to be called."""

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
    output, waiting = None, list(module._forward_hooks.values())
    try:
        for hook in list(module._forward_pre_hooks.values()):
            if hook.with_kwargs:
                args, kwargs = hook.function(module, args, kwargs) or (args, kwargs)
            elif (changed := hook.function(module, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        watch = None
        if state.grad_enabled and (module._backward_hooks or module._backward_pre_hooks):
            from microdl.nn.modules._backward_hooks import BackwardWatch

            watch = BackwardWatch(module)
        given, args = args, watch.inputs(args) if watch else args
        output = module.forward(*args, **kwargs)
        while waiting:
            output = _after(waiting.pop(0), module, args, kwargs, output)
    except Exception:
        for hook in waiting:
            if hook.always_call:
                _after(hook, module, args, kwargs, output)
        raise
    if watch is None:
        return output
    for original, copy in zip(given, args, strict=True):
        if copy is not original and copy._memory.writes:  # an in-place layer meant to change the original
            original.copy_(copy)
    return watch.outputs(output)


def _after(hook: Hook, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    changed = hook.function(module, args, kwargs, output) if hook.with_kwargs else hook.function(module, args, output)
    return output if changed is None else changed
