"""The older home of `ir._summary`."""

from microdl.ir._summary import evaluating

__all__ = ["evaluating"]
