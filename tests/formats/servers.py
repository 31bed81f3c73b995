"""A web server on loopback that serves a folder, and misbehaves as it is told."""

import http.server
import re
import threading
import urllib.parse


class Server(http.server.ThreadingHTTPServer):
    """`fault(path, range)` gives None, a status, "drop", "cut", "stall" or "whole"."""

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.fault, self.versioned = lambda *_: None, True
        self.sent, self.closing = [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # A client may hang up.

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, asked = self.server, self.headers.get("Range")
        path = server.folder / urllib.parse.unquote(self.path.partition("?")[0][1:])
        fault = server.fault(self.path, asked)
        if fault == "stall":
            server.closing.wait(60)
        if fault in ("drop", "stall"):
            return
        if isinstance(fault, int) or not path.exists():
            return self.send_error(fault or 404)
        status, headers = 200, {}
        if path.is_dir():
            names = [child.name + "/" * child.is_dir() for child in path.iterdir()]
            data = "".join(f'<a href="{name}">' for name in names).encode()
            headers["Content-Type"] = "text/html"
        else:
            data = path.read_bytes()
        if server.versioned:
            headers["ETag"] = f'"{path.stat().st_mtime_ns}"'
        if asked and fault != "whole":
            first, last = map(int, re.findall(r"\d+", asked))
            size, data = len(data), data[first : last + 1]
            status, span = (206, f"{first}-{first + len(data) - 1}") if data else (416, "*")
            headers["Content-Range"] = f"bytes {span}/{size}"
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        server.sent.append(len(data))
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)
