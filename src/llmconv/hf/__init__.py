"""Hugging Face model and adapter folders, read without transformers."""
