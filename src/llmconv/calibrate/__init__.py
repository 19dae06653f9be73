"""Runs the merged model a layer at a time, and measures the inputs of its matrices."""
