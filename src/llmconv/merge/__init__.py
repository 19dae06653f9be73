"""The merged Hugging Face folder."""
