import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from jumar.recipe.reward import GradingOptions
from jumar.rewards.grader import Grader


@pytest.fixture
def grade():
    """Grades (response, row) pairs at once. An error is returned in its reward's place."""

    def run(reward, pairs, local_model=None, **options):
        grader = Grader(reward, GradingOptions(**options), local_model)

        async def together():
            return await asyncio.gather(*(grader.grade(*pair) for pair in pairs), return_exceptions=True)

        try:
            for _, row in pairs:
                grader.check_row(row, "rows.jsonl:1")
            return asyncio.run(together())
        finally:
            grader.close()

    return run


@pytest.fixture
def serve():
    """Starts a loopback service whose `answer(path, headers, body)` returns a status and JSON."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, reply = answer(self.path, self.headers, body)
                self.send_response(status)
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
