"""Reading and writing tensors in chunks. Headers need neither numpy nor torch."""
