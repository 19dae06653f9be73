"""The command line: parse options and print results. The flags come from options.py."""
