"""Plain data in, figures and one HTML page out."""

from corral.report.contents import Report

__all__ = ["Report"]
