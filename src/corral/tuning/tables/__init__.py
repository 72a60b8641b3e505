"""Recipes × folds on a table: the search behind the estimators."""
