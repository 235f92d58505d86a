"""Drivers to model inputs, by one function for towers and grid cells."""
