"""What is recorded of the reference: its prompts, outputs and settings, and the golden file."""
