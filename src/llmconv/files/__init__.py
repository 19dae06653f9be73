"""Input folders, on disk or on the Hub, and their text and JSON files."""
