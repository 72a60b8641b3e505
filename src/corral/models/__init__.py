"""The built-in networks, and populations of any other."""

from corral.models.stack import Stack

__all__ = ["Stack"]
