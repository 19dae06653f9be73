"""Real Triton on loopback, from NVIDIA's wheel, with a double of its TensorRT-LLM backend."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from support.processes import TESTS

HOST = "127.0.0.1"
_SECONDS = 240


@dataclass(frozen=True)
class Triton:
    http_port: int
    grpc_port: int

    def request(self, method, route, body=None):
        with closing(HTTPConnection(HOST, self.http_port, timeout=_SECONDS)) as connection:
            connection.request(method, route, body and json.dumps(body))
            response = connection.getresponse()
            return response.status, response.read().decode()

    def generate(self, **fields):
        return json.loads(self.request("POST", "/v2/models/text/generate", fields)[1])

    def stream(self, **fields):
        _, text = self.request("POST", "/v2/models/text_stream/generate_stream", fields)
        return [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n") if event]

    @property
    def is_ready(self):
        with suppress(OSError):
            return self.request("GET", "/v2/health/ready")[0] == 200
        return False


@contextmanager
def triton_server(start_command, scratch, **variables):
    """Run `start_command`, a list that begins with `tritonserver`. Yield once the models load."""
    home = Path(os.environ["LLMCONV_TRITON"])
    with ExitStack() as probes:
        sockets = [probes.enter_context(socket.create_server((HOST, 0))) for _ in range(2)]
        server = Triton(*(probe.getsockname()[1] for probe in sockets))
    words = [home / "bin" / start_command[0], *start_command[1:]]
    words += [f"--backend-directory={_backends(home, scratch)}", "--allow-metrics=false"]
    words += [f"--http-address={HOST}", f"--http-port={server.http_port}"]
    words += [f"--grpc-address={HOST}", f"--grpc-port={server.grpc_port}"]
    words += ["--disable-auto-complete-config"]  # as NVIDIA's launcher does
    libraries = [sysconfig.get_config_var("LIBDIR"), str(home.parents[1] / "nvidia_pytriton.libs")]
    environment = {
        **os.environ,
        **variables,
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        # The Python backend takes its packages from the first python3 on the PATH.
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    log = scratch / "triton.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            words, stdout=output, stderr=output, env=environment, start_new_session=True
        )
    try:
        deadline = time.monotonic() + _SECONDS
        while not server.is_ready:
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield server
    finally:
        process.terminate()  # only an orderly end frees the Python backend's shared memory
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _backends(home, scratch):
    """Return a folder with the Python backend, and the double under the real backend's name."""
    folder, version = scratch / "backends", sysconfig.get_python_version()
    shutil.copytree(home / "backends", folder)
    stub = home / "python_backend_stubs" / version / "triton_python_backend_stub"
    Path(shutil.copy(stub, folder / "python")).chmod(0o755)
    double = shutil.copytree(TESTS / "doubles", folder / "tensorrtllm")
    (double / "triton_backend.py").rename(double / "model.py")
    return folder
