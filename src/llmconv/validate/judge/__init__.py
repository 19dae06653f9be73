"""From a subject's outcome to a verdict: bounds, checks and diagnosis."""
