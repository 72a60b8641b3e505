"""A Griffe extension for the API page."""

import re
from typing import Any

import griffe


class PlainDocstrings(griffe.Extension):
    """Adapts docstrings that were written to be read as plain text."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            # Only the plural heading is shown as code, and Markdown would take N[i][j] for a link.
            text = re.sub("^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)
            obj.docstring.value = re.sub(r"(?<= )[A-Z]\[[a-z]\]\[[a-z]\]", r"`\g<0>`", text)
