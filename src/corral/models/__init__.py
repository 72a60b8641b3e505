"""The built-in networks, heads for several tasks, and populations of any other network."""

from corral.models.multitask import MultiTask
from corral.models.stack import Stack

__all__ = ["MultiTask", "Stack"]
