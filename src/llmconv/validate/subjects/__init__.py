"""What can be validated. Each subject runs a golden file's prompts, and gives a SubjectOutput."""
