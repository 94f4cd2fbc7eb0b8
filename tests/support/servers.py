"""Servers on loopback, with faults on request."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _answer(self, status, content=b"", length=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content) if length is None else length))
        self.end_headers()
        self.wfile.write(content)
        self.close_connection = length is not None

    def do_GET(self):
        site = self.server.site
        name = re.split("/|%2F", self.path.partition("?")[0])[-1]
        with site.lock:
            site.requests.append((name, self.path, dict(self.headers)))
            fault = site.fault(name, sum(name == each[0] for each in site.requests))
        if isinstance(fault, int) or not (site.folder / name).is_file():
            return self._answer(fault or 404)
        if fault == "hang":
            site.closing.wait()
        if fault in ("hang", "drop"):
            self.close_connection = True
            return None
        content, status = (site.folder / name).read_bytes(), 200
        if site.has_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            content = content[int(span[1]) : int(span[2] or len(content)) + 1]
            status = 206 if content else 416
        if fault == "flip":
            content = bytes(byte ^ 1 for byte in content)
        half = content[: len(content) // 2]
        return self._answer(
            status, half if fault in ("cut", "short") else content, len(content) if fault == "cut" else None
        )


class Site:
    """Serves one folder. `fault(name, number of the request for it)` gives a status, the name of a fault, or None."""

    def __init__(self, folder):
        self.folder, self.has_ranges, self.fault = folder, True, lambda name, number: None
        self.requests, self.lock, self.closing = [], threading.Lock(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.site, self._server.handle_error = self, lambda *_: None
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}/data"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def shard_requests(self):
        return [name for name, *_ in self.requests if name.endswith(".tar")]

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()
