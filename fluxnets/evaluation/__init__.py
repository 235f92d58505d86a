"""Scales and metrics as pure functions."""
