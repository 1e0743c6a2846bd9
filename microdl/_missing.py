"""The older spelling of `_errors.explain_missing_names`."""

import sys
from typing import Any

from microdl._errors import explain_missing_names


def reporter(module: str) -> Any:
    """A module's `__getattr__`."""
    explain_missing_names(module)
    return sys.modules[module].__getattr__
