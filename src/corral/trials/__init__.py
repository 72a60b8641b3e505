"""Trials, and the one runner that trains them for searches, estimators, reports and ensembles."""
