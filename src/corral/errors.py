"""The error that Corral raises for input it cannot use."""


class CorralError(ValueError):
    """Bad input. The message gives the rule, the value found and the remedy."""
