"""Tiles, streaming and aggregation into a product."""
