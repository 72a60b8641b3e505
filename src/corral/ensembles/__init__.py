"""Combining models (section 7.11)."""

from corral.ensembles.selection import greedy_shares

__all__ = ["greedy_shares"]
