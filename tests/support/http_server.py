"""A small JSON server on loopback, for standing in for engines and resources servers."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class JsonServer:
    """Subclasses write `handle(path, body, headers)`, which returns `(status, body)` or `(status, body, headers)`.

    A body may be bytes, a JSON value, or an iterator of values to stream as events. None drops the connection.
    """

    routes = ()
    """Those that it admits to having."""

    def __init__(self, port=0):
        self.port = port
        self._connections = set()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def root(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        owner = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self):
                owner._connections.add(self.connection)
                with contextlib.suppress(OSError):
                    super().handle()
                owner._connections.discard(self.connection)

            def do_POST(self):
                length = int(self.headers.get("content-length", 0))
                if len(sent := self.rfile.read(length)) < length:
                    raise ConnectionResetError
                reply = owner.handle(self.path, json.loads(sent or "null"), self.headers)
                if reply is None:
                    raise ConnectionResetError
                self.answer(*reply)

            do_GET = do_POST

            def do_OPTIONS(self):
                self.answer(405 if self.path in owner.routes else 404, {})

            def answer(self, status, body, headers=()):
                self.send_response(status)
                for name, value in dict(headers).items():
                    self.send_header(name, value)
                if hasattr(body, "__next__"):
                    self.send_header("content-type", "text/event-stream")
                    self.send_header("connection", "close")
                    self.end_headers()
                    for event in body:
                        text = event if isinstance(event, str) else json.dumps(event, separators=(",", ":"))
                        self.wfile.write(f"data: {text}\n\n".encode())
                    return
                content = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_header("content-length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256
            block_on_close = False

        self._server = Server(("127.0.0.1", self.port), Handler)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        """As a dying process would: every connection goes too."""
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
