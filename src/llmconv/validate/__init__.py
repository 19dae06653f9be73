"""Golden outputs from transformers, the subjects that are compared with them, and the verdict."""
