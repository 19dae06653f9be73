"""Reads what a subject stores: its rows, and each container's quantized weights, decoded."""
