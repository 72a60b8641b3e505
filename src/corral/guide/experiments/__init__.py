"""One experiment for each section.

Each has a ``run(figure)`` that draws on the figure and yields its comparisons. It trains through the
public API alone, and draws all its random numbers from torch's default generator, which the caller seeds.
"""
