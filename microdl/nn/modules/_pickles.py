"""Bringing the attributes of an unpickled module up to date, be it from microdl 0.1 or from an older PyTorch."""

from collections import OrderedDict
from typing import Any

from microdl.nn.modules._calling import HOOK_TABLES, Hook
from microdl.nn.modules._members import CHILD, NOUNS


def upgrade(attributes: dict[str, Any]) -> bool:
    """Add what a module's `__dict__` lacks, and say whether there was any such thing."""
    if (kinds := attributes.pop("_kinds", None)) is not None:  # 0.1 had its members as attributes, and this list
        for kind, noun in NOUNS.items():
            attributes[kind] = {name: attributes[name] for name, each in kinds.items() if each == noun}
    lacking = [table for table in HOOK_TABLES if table not in attributes]
    if CHILD not in attributes or not lacking:
        return False
    attributes.update({table: OrderedDict() for table in lacking})
    attributes.setdefault("_non_persistent_buffers_set", set())
    attributes.setdefault("_is_full_backward_hook", bool(attributes["_backward_hooks"]) or None)
    for table in HOOK_TABLES:
        for key, hook in list(attributes[table].items()):
            if isinstance(hook, Hook):
                attributes[table][key] = hook.function
                if hook.with_kwargs:
                    attributes[f"{table}_with_kwargs"][key] = True
                if hook.always_call:
                    attributes["_forward_hooks_always_called"][key] = True
    return True
