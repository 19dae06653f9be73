"""Golden outputs from transformers, the runners of each subject, and their comparison."""
