"""Whole workflows, composed from the layers below."""
