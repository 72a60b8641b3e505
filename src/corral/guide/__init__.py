"""The chapter, one section at a time: its text in ``sections``, and its demonstration in ``experiments``.

Importing this package, or reading the text, needs no numerical library.
"""

from corral.guide.catalogue import Section, Text, all_sections, find_section
from corral.guide.comparisons import Comparison
from corral.guide.phrases import PHRASES

__all__ = ["PHRASES", "Comparison", "Section", "Text", "all_sections", "find_section"]
