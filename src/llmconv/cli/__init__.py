"""The command line: one module for each command, with options in and rendering out."""
