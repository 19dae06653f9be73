"""One runner for each subject. Each turns a Golden's prompts into an Outcome."""
