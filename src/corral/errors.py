"""The error and the warning that Corral raises."""


class CorralError(ValueError):
    """Bad input. The message gives the rule, the value found and the remedy."""


class CorralWarning(UserWarning):
    """Something about the data or the model that may make a result wrong, with the remedy."""
