"""Adapters over a base model, and the merged folder."""
