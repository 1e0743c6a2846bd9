"""How a Module files its parameters, buffers and children.

As in PyTorch, they are in the dicts `_parameters`, `_buffers` and `_modules`, which programs read and edit. Each dict
mirrors its entries among the module's ordinary attributes, so that reading one never has to go through `__getattr__`.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, MutableMapping
from typing import Any

PARAMETER, BUFFER, CHILD = KINDS = "_parameters", "_buffers", "_modules"
NOUNS = {PARAMETER: "parameter", BUFFER: "buffer", CHILD: "child module"}


class Members(dict[str, Any]):
    """A module's members of one kind, by name."""

    __slots__ = ("owner",)

    def __init__(self, module: Any, members: Mapping[str, Any]) -> None:
        super().__init__(members)
        self.owner = weakref.ref(module)  # weak, so that a model is freed without the cycle collector
        vars(module).update(members)

    def __setitem__(self, name: str, member: Any) -> None:
        super().__setitem__(name, member)
        self._mirror()[name] = member

    def __delitem__(self, name: str) -> None:
        member, mirror = super().pop(name), self._mirror()
        if name in mirror and mirror[name] is member:
            del mirror[name]

    def _mirror(self) -> dict[str, Any]:
        return getattr(self.owner(), "__dict__", {})

    # A dict's own forms of these would bypass the two methods above.
    clear, setdefault, update = MutableMapping.clear, MutableMapping.setdefault, MutableMapping.update

    def __ior__(self, other: Any) -> Members:  # type: ignore[override, misc]
        self.update(other)
        return self

    def pop(self, name: str, *default: Any) -> Any:
        if name not in self:
            return super().pop(name, *default)
        member = self[name]
        del self[name]
        return member

    def popitem(self, last: bool = True) -> tuple[str, Any]:
        if not self:
            raise KeyError("there is no member to remove")
        name = next(reversed(self) if last else iter(self))
        return name, self.pop(name)

    def move_to_end(self, key: str, last: bool = True) -> None:
        """As in the OrderedDict that these were in older PyTorch."""
        self[key] = self.pop(key)
        for name in [] if last else list(self)[:-1]:
            self.move_to_end(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class MembersOfKind:
    """The attribute `_parameters`, `_buffers` or `_modules`. Whatever dict is put there becomes the module's own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.kind = name

    def __get__(self, module: Any, owner: type | None = None) -> Members:
        if module is None:
            return self  # type: ignore[return-value]
        members = module.__dict__.get(self.kind)
        if members is None:
            raise not_initialized(module)
        if type(members) is not Members or members.owner() is not module:  # `__dict__` was filled from elsewhere
            members = vars(module)[self.kind] = Members(module, members)
        return members

    def __set__(self, module: Any, members: Mapping[str, Any]) -> None:
        attributes, members = vars(module), dict(members)
        for name in attributes.get(self.kind, ()):
            attributes.pop(name, None)
        attributes[self.kind] = Members(module, members)


def without_mirrors(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A module's `__dict__` as PyTorch would have it."""
    members = {kind: dict(attributes[kind]) for kind in KINDS if kind in attributes}
    mirrored = {name for each in members.values() for name, member in each.items() if attributes.get(name) is member}
    return {name: value for name, value in attributes.items() if name not in mirrored} | members


def not_initialized(module: Any) -> AttributeError:
    """The error for a module whose `__init__` has not called the base's."""
    name = type(module).__name__
    return AttributeError(
        f"{name} is used before Module.__init__() has run: call super().__init__() at the start of {name}.__init__"
    )
