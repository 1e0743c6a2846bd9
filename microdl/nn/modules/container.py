"""Modules that hold other modules or parameters, as a list or as a dict."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, MutableSequence, ValuesView
from typing import Any, ClassVar, Self

from microdl._tensor import Tensor
from microdl.nn.modules._members import CHILD, PARAMETER, Members
from microdl.nn.modules.module import Module
from microdl.nn.parameter import Parameter


class _Container(Module):
    _holds: ClassVar[str] = CHILD

    @property
    def _items(self) -> Members:
        return getattr(self, self._holds)

    def _put(self, name: str, item: Any) -> None:
        if self._holds == PARAMETER and isinstance(item, Tensor) and not isinstance(item, Parameter):
            item = Parameter(item)
        self._register(self._holds, name, item, replace=False)

    def __len__(self) -> int:
        return len(self._items)

    def extra_repr(self) -> str:
        parameters = self._own(PARAMETER) if self._holds == PARAMETER else []
        return "\n".join(f"({name}): Parameter of {each.dtype} {tuple(each.shape)}" for name, each in parameters)


class _List(_Container):
    """Items named by their positions."""

    def _name_at(self, index: int) -> str:
        names = list(self._items)
        if not -len(names) <= operator.index(index) < len(names):
            raise IndexError(f"index {index} is out of range for a {type(self).__name__} of {len(names)}")
        return names[index]

    def _edit(self, change: Callable[[MutableSequence[Any]], object]) -> Self:
        """Change the items as a list, and number them afresh."""
        items = list(self)
        change(items)
        renumbered = self._like(items)  # which checks them, before anything here is lost
        self._items.clear()
        self._items.update(renumbered._items)
        return self

    def _like(self, items: Iterable[Any]) -> _List:
        return ModuleList(items) if self._holds == CHILD else ParameterList(items)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._items.values()))

    def __getitem__(self, index: int | slice) -> Any:
        return self._like(list(self)[index]) if isinstance(index, slice) else self._items[self._name_at(index)]

    def __setitem__(self, index: int, item: Any) -> None:
        self._put(self._name_at(index), item)

    def __delitem__(self, index: int | slice) -> None:
        self._edit(lambda items: items.__delitem__(index))

    def __add__(self, other: Iterable[Any]) -> Any:
        return self._like([*self, *other])

    def __iadd__(self, items: Iterable[Any]) -> Self:
        return self.extend(items)

    def append(self, module: Any) -> Self:
        """Add an item at the end."""
        self._put(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        """Add items at the end."""
        for item in list(modules):
            self.append(item)
        return self

    def insert(self, index: int, module: Any) -> Self:
        """Add an item before `index`."""
        return self._edit(lambda items: items.insert(index, module))

    def pop(self, key: int | slice) -> Any:
        """Remove an item and return it."""
        item = self[key]
        del self[key]
        return item


class Sequential(_List):
    """Modules applied one after another. Give them one by one, or as a dict to choose their names."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        named = len(args) == 1 and isinstance(args[0], dict)
        for name, module in args[0].items() if named else enumerate(args):
            self.add_module(str(name), module)

    def forward(self, input: Any) -> Any:
        for module in self._modules.values():
            input = module(input)
        return input

    def _like(self, items: Iterable[Any]) -> Sequential:
        return Sequential(*items)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):  # the layers keep their names, and so their state_dict keys
            return type(self)(OrderedDict(list(self._modules.items())[index]))
        return super().__getitem__(index)

    def __mul__(self, times: int) -> Sequential:
        return self._like(list(self) * times)

    __rmul__ = __mul__


class ModuleList(_List):
    """A list of modules."""

    def __init__(self, modules: Iterable[Module | None] | None = None) -> None:
        super().__init__()
        if modules is not None:
            self.extend(modules)


class ParameterList(_List):
    """A list of parameters. Plain tensors become parameters."""

    _holds = PARAMETER

    def __init__(self, values: Iterable[Tensor | None] | None = None) -> None:
        super().__init__()
        if values is not None:
            self.extend(values)


class _Dict(_Container):
    """Items named by their keys. As in PyTorch it is no Mapping, and subclasses may override any method alone."""

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._items))

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self._items))

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        del self._items[key]

    def keys(self) -> KeysView[str]:
        """The keys."""
        return self._items.keys()

    def values(self) -> ValuesView[Any]:
        """The items."""
        return self._items.values()

    def items(self) -> ItemsView[str, Any]:
        """Each key with its item."""
        return self._items.items()

    def update(self, other: Any = (), /, **named: Any) -> None:
        """Add the items of a mapping, or of pairs."""
        for key, item in dict(other, **named).items():
            self[key] = item

    def pop(self, key: str, *default: Any) -> Any:
        """Remove an item and return it."""
        return self._items.pop(key, *default)

    def clear(self) -> None:
        """Remove every item."""
        self._items.clear()


class ModuleDict(_Dict):
    """A dict of modules, in the order of insertion."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        if modules is not None:
            self.update(modules)


class ParameterDict(_Dict):
    """A dict of parameters. Plain tensors become parameters."""

    _holds = PARAMETER

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        super().__init__()
        if parameters is not None:  # PyTorch sorts a plain dict's keys, and saved optimizer state relies on the order
            self.update(sorted(parameters.items()) if type(parameters) is dict else parameters)

    def get(self, key: str, default: Any = None) -> Any:
        """The parameter, or `default` if there is none."""
        return self._items.get(key, default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        """The parameter, which becomes `default` if there is none."""
        if key not in self:
            self[key] = default
        return self[key]

    def popitem(self) -> tuple[str, Any]:
        """Remove the last parameter, and return it with its key."""
        return self._items.popitem()
