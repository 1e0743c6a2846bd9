"""How a Module files its parameters, buffers and children.

They are ordinary instance attributes, so that reading one costs nothing extra. `Module._kinds` lists which attributes
they are, in the order of their registration.
"""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, Mapping, MutableMapping
from typing import Any

PARAMETER, BUFFER, CHILD = "parameter", "buffer", "child module"


class Members(MutableMapping[str, Any]):
    """A live view, by name, of a module's members of one kind."""

    def __init__(self, module: Any, kind: str) -> None:
        self._attributes, self._kinds, self._kind = vars(module), module._kinds, kind

    def __getitem__(self, name: str) -> Any:
        if self._kinds.get(name) != self._kind:
            raise KeyError(name)
        return self._attributes[name]

    def __setitem__(self, name: str, member: Any) -> None:
        if self._kinds.get(name) != self._kind:
            self._kinds.pop(name, None)  # it goes to the end of its new kind
        self._kinds[name], self._attributes[name] = self._kind, member

    def __delitem__(self, name: str) -> None:
        self[name]  # a member of another kind is not ours to delete
        del self._kinds[name], self._attributes[name]

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, kind in self._kinds.items() if kind == self._kind])

    def __len__(self) -> int:
        return list(self._kinds.values()).count(self._kind)

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def items(self) -> ItemsView[str, Any]:
        return dict(self).items()  # a dict's own view can be reversed

    def __repr__(self) -> str:
        return repr(dict(self))


class MembersOfKind:
    """The attribute `_parameters`, `_buffers` or `_modules`, which PyTorch programs read and edit as dicts."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __get__(self, module: Any, owner: type | None = None) -> Members:
        return self if module is None else Members(module, self.kind)  # type: ignore[return-value]

    def __set__(self, module: Any, members: Mapping[str, Any]) -> None:
        current, members = Members(module, self.kind), dict(members)
        for name in current:
            del current[name]
        current.update(members)


class SetByInit:
    """Stands in the class for an attribute that `Module.__init__` sets, and explains its absence."""

    def __get__(self, module: Any, owner: type) -> Any:
        if module is None:
            return self
        raise AttributeError(
            f"{owner.__name__} is used before Module.__init__() has run: "
            f"call super().__init__() at the start of {owner.__name__}.__init__"
        )
