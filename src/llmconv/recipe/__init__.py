"""Recipes: every stage, from one checked-in file."""
