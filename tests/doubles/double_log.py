"""Lets tests see how a double was called, and tell it how to misbehave."""

import json
import os


def record(call, **details):
    with open(os.environ["DOUBLE_CALLS"], "a") as log:
        log.write(json.dumps({"call": call, "pid": os.getpid(), **details}) + "\n")


def setting(name, default=""):
    return os.environ.get(f"DOUBLE_{name.upper()}", default)
