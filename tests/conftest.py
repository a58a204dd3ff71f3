import gc
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from more, and tests run side by side
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects, which every full collection would walk again


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's cache."""
    os.environ["JUMAR_CACHE"] = str(tmp_path_factory.mktemp("token-cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)` is the folder of a small random model, saved by transformers."""
    from tests.support.models import save_tiny

    folders = {}

    def folder_of(family="qwen3", **config):
        key = repr((family, sorted(config.items())))
        if key not in folders:
            folders[key] = save_tiny(tmp_path_factory.mktemp(family), family, **config)
        return folders[key]

    return folder_of


@pytest.fixture
def serve():
    """Starts a loopback service whose `answer(path, headers, body)` returns a status, JSON and perhaps headers."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, reply, *headers = answer(self.path, self.headers, body)
                self.send_response(status)
                for name, value in dict(*headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        servers.append(server := Server(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def job(tmp_path, tiny, capsys, monkeypatch):
    """Runs commands in this process, in a folder of its own, on a recipe whose model is `tiny()`."""
    from tests.support.job import Job

    monkeypatch.chdir(tmp_path)
    return Job(tiny(), capsys, monkeypatch)


@pytest.fixture(scope="module")
def ranks():
    """`ranks(n).run(case, ...)`, on processes that a file's tests share. Idle gloo groups poll, and slow the others."""
    from tests.support.ranks import Ranks

    pools = {}
    yield lambda size: pools.setdefault(size, Ranks(size))
    for pool in pools.values():
        pool.close()


@pytest.fixture(params=["torch's own", "oneDNN"])
def library(request, monkeypatch):
    """Runs a test with each library of a CPU's products, whichever this CPU prefers, and at any size."""
    import torch

    from jumar.kernels import matmul

    monkeypatch.setattr(matmul.matmul, "switched_off", set())
    monkeypatch.setattr(matmul.matmul, "fused", {"cpu": matmul.ONEDNN} if request.param == "oneDNN" else {})
    monkeypatch.setattr(matmul, "_SMALLEST_WEIGHT", 1)
    if request.param == "oneDNN" and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    return request.param
