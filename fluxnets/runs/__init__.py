"""The run folder: writing it, and reading an ensemble back."""
