"""The command line: options in, rendering out. The flags come from options.py."""
