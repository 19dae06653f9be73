"""Turns a subject's weights and outputs into a verdict: bounds, checks and diagnosis."""
