"""Runs a TensorRT-LLM checkpoint on the CPU in float32, rank by rank, from its files alone.

A hidden state is [copies, tokens, hidden]. Every tensor-parallel rank has its own copy of the
state and of each norm. While all copies are equal, only one is kept.
"""
