"""A real S3 server on loopback, and a relay in front of it that counts, holds and fails requests."""

import http.client
import os
import subprocess
import threading
import uuid
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import httpx
from obstore.store import S3Store

from support.command import free_port, wait_for

WEED = os.environ.get("GYM_WEED") or Path(__file__).parents[2] / ".peers/seaweedfs/bin/weed"
KEY_ID, SECRET = "key-id-of-the-test", "secret-of-the-test"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}


def check_is_offline():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "Run this under scripts/offline, as `make test-buckets` does."


class S3Server:
    """SeaweedFS."""

    def __init__(self, folder):
        check_is_offline()
        self._folder = folder
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._ports = {name: free_port() for name in names}
        self.port = self._ports["s3.port"]

    def __enter__(self):
        flags = ["-s3", f"-dir={self._folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        flags += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=1024", "-volume.max=1000"]
        flags += [f"-{name}={port}" for name, port in self._ports.items()]
        one_volume_at_a_time = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (self._folder / "log").open("w") as log:
            environment = os.environ | CREDENTIALS | one_volume_at_a_time
            self._process = subprocess.Popen([WEED, "server", *flags], env=environment, stdout=log, stderr=log)
        try:
            wait_for(self._is_up)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        for port in self._ports.values():
            for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket.unlink()

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:8]}"
        httpx.post(f"http://127.0.0.1:{self._ports['filer.port']}/buckets/{name}/", trust_env=False).raise_for_status()
        return name

    def _is_up(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{self.port}", trust_env=False).status_code


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def is_copy(self):
        return "x-amz-copy-source" in self.headers

    @property
    def uploads_a_pack(self):
        return self.method == "PUT" and "/gym-packs/" in self.path and not self.is_copy

    @property
    def writes_the_manifest(self):
        return self.method == "PUT" and self.path.endswith("/gym-checkpoint.json")

    @property
    def size(self):
        return len(self.path) + sum(len(name) + len(value) + 4 for name, value in self.headers.items()) + len(self.body)


class Bucket:
    """A new one. The product reaches it through the relay, and the test through `store`."""

    def __init__(self, server):
        name, self._port = server.new_bucket(), server.port
        self.url = f"s3://{name}"
        keys = {name.lower(): value for name, value in CREDENTIALS.items()}
        self.store = S3Store(
            name, endpoint=f"http://127.0.0.1:{server.port}", client_options={"allow_http": True}, **keys
        )
        self.requests = []
        self.intercept = lambda request: None
        """It may answer with a status and a body, in the server's place."""
        self._closing = threading.Event()

    def __enter__(self):
        self._relay = ThreadingHTTPServer(("127.0.0.1", 0), _Relay)
        self._relay.bucket = self
        threading.Thread(target=self._relay.serve_forever, args=[0.01], daemon=True).start()
        self.variables = CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._relay.server_port}"}
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._relay.shutdown()
        self._relay.server_close()

    def sizes(self, prefix=None):
        return {each["path"]: each["size"] for each in self.store.list(prefix).collect()}

    def hang(self, request=None):
        self._closing.wait()
        return 400, b""

    @contextmanager
    def intercepting(self, intercept):
        before, self.intercept = self.intercept, intercept
        try:
            yield
        finally:
            self.intercept = before

    def bytes_sent(self):
        """Since the last call: every request, with its headers."""
        requests, self.requests = self.requests, []
        return sum(request.size for request in requests)

    def forward(self, request):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(request.method, request.path, request.body, request.headers)
            reply = connection.getresponse()
            kept = {name: reply.getheader(name) for name in ("etag", "last-modified") if reply.getheader(name)}
            return reply.status, reply.read(), kept


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # The client was killed.
            super().handle()

    def relay(self):
        bucket, size = self.server.bucket, int(self.headers.get("content-length", 0))
        request = Request(self.command, self.path, dict(self.headers), self.rfile.read(size))
        if len(request.body) < size:
            return
        bucket.requests.append(request)
        status, body, *headers = bucket.intercept(request) or bucket.forward(request)
        self.send_response(status)
        for name, value in dict(*headers, **{"content-length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass
