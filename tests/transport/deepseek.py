"""A local server that behaves as the documentation of DeepSeek's chat API says."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_KEY = "sk-0123456789abcdef0123456789abcdef"
KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"data: [DONE]\n\n"
# In a stream: send nothing more until the client leaves.
STALL = object()


def chunk(content=None, finish_reason=None):
    choice = {"index": 0, "delta": {"content": content}, "finish_reason": finish_reason}
    body = {"object": "chat.completion.chunk", "choices": [choice]}
    return f"data: {json.dumps(body, ensure_ascii=False)}\n\n".encode()


def answer(*texts, finish_reason="stop"):
    usage = b'data: {"choices":[],"usage":{"total_tokens":9}}\n\n'
    return [chunk(""), *map(chunk, texts), chunk(None, finish_reason), usage, DONE]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        if self.path != "/chat/completions":
            return self._fail(404, "Not found")
        if self.headers["Authorization"] != f"Bearer {API_KEY}":
            return self._fail(401, f"Authentication Fails: {self.headers['Authorization']}")
        if request["model"] not in ("deepseek-flash", "deepseek-v4-pro"):
            return self._fail(400, "Model Not Exist")
        script = self.server.replies.pop(0)
        if isinstance(script, int):
            return self._fail(script, "From the mock")
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream; charset=utf-8")
        self.end_headers()
        with suppress(ConnectionError):
            for part in script:
                if part is STALL:
                    self.rfile.read(1)
                    self.server.client_left.set()
                else:
                    self.wfile.write(part)
        return None

    def _fail(self, status, message):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"message": message, "type": "error"}}).encode())

    def log_message(self, *_):
        pass


@contextmanager
def deepseek(*replies):
    """Each reply is an HTTP status or the parts of a stream. `variables` point term-mcp at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.replies, server.requests = list(replies), []
        server.client_left = threading.Event()
        server.variables = {
            "DEEPSEEK_API_KEY": API_KEY,
            "DEEPSEEK_BASE_URL": f"http://127.0.0.1:{server.server_port}",
        }
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
