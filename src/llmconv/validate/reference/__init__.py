"""The reference: transformers and PEFT themselves, run a layer at a time."""
