"""Runs a real model server on loopback, for as long as a test needs it."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

_STARTUP_SECONDS = 600

VLLM_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
VLLM_ON_LOOPBACK |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


@contextmanager
def running(words, log, environment=None):
    """Start a command that takes --host and --port. Yields its URL, once it has loaded."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as output:
        process = subprocess.Popen(
            [str(word) for word in (*words, "--host", "127.0.0.1", "--port", port)],
            stdout=output,
            stderr=output,
            env=os.environ | (environment or {}),
            start_new_session=True,  # so that its workers can be stopped with it
        )
    try:
        deadline = time.monotonic() + _STARTUP_SECONDS
        while not _is_healthy(url):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_healthy(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"{url}/health", timeout=5):
        return True
    return False
