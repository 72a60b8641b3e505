"""The kinds of model that the trial runner can train."""
