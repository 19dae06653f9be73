"""Hugging Face model, adapter and tokenizer folders. Only live/ imports transformers."""
