"""Folds and fits into a run."""
