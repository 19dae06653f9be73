"""Checks a running OpenAI-compatible server, from its replies alone."""
