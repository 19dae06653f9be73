"""PEFT adapters: their settings, keys and arithmetic, as a lazy overlay on a base model."""
