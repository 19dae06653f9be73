"""Data sets for --calibration and --prompts, read as the trainers read them."""
