"""The `fast` extra's HTTP client, against a server that sends the very bytes that each test gives it."""

import asyncio
import socket
import ssl
import struct
import subprocess
from contextlib import aclosing, asynccontextmanager
from functools import partial

import anyio
import pytest

from gym_adapters import direct
from gym_adapters.connections import Broken, HttpxConnections, NotSent
from gym_adapters.direct import DirectConnections
from support.command import free_port

pytestmark = pytest.mark.anyio

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
END, CLOSE = b"0\r\n\r\n", None
NEVER = 3600


@pytest.fixture(params=[False, True], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param}


def piece(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Wire:
    """Each request is answered with the next list of `replies`. `writer` is the latest request's."""

    def __init__(self, replies):
        self.replies, self.requests, self.connections = list(replies), [], 0
        self.hung_up = asyncio.Event()

    async def serve(self, reader, writer):
        self.connections += 1
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = head.partition(b"content-length: ")[2].partition(b"\r")[0]
                self.requests.append(head + await reader.readexactly(int(length or 0)))
                self.writer = writer
                for part in self.replies.pop(0):
                    if part is CLOSE:
                        return
                    writer.write(part)
        except (asyncio.IncompleteReadError, OSError):
            self.hung_up.set()
        finally:
            writer.close()

    async def ask(self, target="/", headers=None, content=None):
        return await self.client.send("POST" if content else "GET", self.url + target, headers or {}, content)

    async def read(self, *arguments):
        async with aclosing(await self.ask(*arguments)) as reply:
            body = b""
            while chunk := await reply.next_chunk():
                body += chunk
        return reply.status_code, body


@asynccontextmanager
async def wire(*replies, tls=None):
    made = Wire(replies)
    server = await asyncio.start_server(made.serve, "127.0.0.1", 0, ssl=tls)
    made.url = f"{'https' if tls else 'http'}://localhost:{server.sockets[0].getsockname()[1]}"
    try:
        async with aclosing(DirectConnections(is_tls=bool(tls))) as made.client:
            with anyio.fail_after(60):
                yield made
    finally:
        server.close()


@pytest.mark.parametrize(
    ("parts", "connections"),
    [
        ([OK], 1),
        ([CHUNKED, piece(b"o"), piece(b"k"), END], 1),
        ([b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n", OK], 1),
        ([OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n")], 2),
        ([b"HTTP/1.0 200 OK\r\n\r\nok", CLOSE], 2),
        ([OK + OK.replace(b"ok", b"no")], 2),
    ],
    ids=["length", "chunks", "hints first", "asks to close", "ends by closing", "one reply too many"],
)
async def test_reply_is_read_whole_and_only_a_clean_connection_is_used_again(parts, connections):
    async with wire(parts, parts) as server:
        assert [await server.read(), await server.read()] == [(200, b"ok")] * 2
        assert server.connections == connections


async def test_request_has_its_target_headers_and_body():
    async with wire([OK]) as server:
        await server.read("/a b/é?x=%20", {"x-key": "1"}, b"{}" * 2**20)
        head, _, body = server.requests[0].partition(b"\r\n\r\n")
    first, *lines = head.decode().split("\r\n")
    assert first == "POST /a%20b/%C3%A9?x=%20 HTTP/1.1"
    assert {"x-key: 1", f"host: {server.url.removeprefix('http://')}"} <= set(lines)
    assert body == b"{}" * 2**20


async def test_header_with_a_line_break_is_not_sent():
    async with wire() as server:
        with pytest.raises(Broken, match="line break"):
            await server.ask("/", {"cookie": "a\r\nb: c"})
        assert not server.connections


@pytest.mark.parametrize(
    "parts",
    [
        [CLOSE],
        [b"Hello.\r\n"],
        [OK[:-1], CLOSE],
        [CHUNKED, piece(b"o"), CLOSE],
        [CHUNKED, b"zz\r\n"],
        [b"HTTP/1.1 200 OK\r\nx: " + b"y" * 2**20],
    ],
    ids=["nothing", "not HTTP", "short body", "no last chunk", "bad chunk", "endless header"],
)
async def test_broken_reply_is_an_error_and_the_next_request_is_unharmed(parts):
    async with wire(parts, [OK]) as server:
        with pytest.raises(Broken) as raised:
            await server.read()
        assert not isinstance(raised.value, NotSent)
        assert await server.read() == (200, b"ok")


async def test_what_came_before_a_break_is_delivered_first():
    async with wire([CHUNKED, piece(b"kept"), CLOSE]) as server, aclosing(await server.ask()) as reply:
        assert await reply.gather(NEVER) == b"kept"
        with pytest.raises(Broken):
            await reply.gather(NEVER)


async def test_refused_connection_is_known_not_to_have_sent():
    with pytest.raises(NotSent):
        await DirectConnections(is_tls=False).send("GET", f"http://127.0.0.1:{free_port()}/", {}, None)


async def test_leaving_a_reply_closes_its_connection():
    async with wire([CHUNKED, piece(b"a")]) as server:
        await (await server.ask()).aclose()
        await server.hung_up.wait()
        assert server.connections == 1


async def test_gathering_ends_with_the_reply_or_with_its_time():
    async with wire([CHUNKED, piece(b"a")], [OK]) as server:
        async with aclosing(await server.ask()) as reply:
            assert await reply.gather(0.01) == b"a"
            rest = asyncio.ensure_future(reply.gather(NEVER))
            for part in (piece(b"b"), piece(b"c"), END):
                await anyio.wait_all_tasks_blocked()
                server.writer.write(part)
            assert await rest == b"bc"
        assert (await server.read(), server.connections) == ((200, b"ok"), 1)


@pytest.mark.parametrize("is_reset", [False, True])
async def test_a_break_while_the_socket_rests_is_an_error_after_what_came_before(is_reset):
    async with wire([CHUNKED]) as server, aclosing(await server.ask()) as reply:
        gathered = asyncio.ensure_future(reply.gather(NEVER))
        await anyio.wait_all_tasks_blocked()
        server.writer.write(piece(b"a"))
        await anyio.wait_all_tasks_blocked()
        if is_reset:
            no_linger = struct.pack("ii", 1, 0)
            server.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        server.writer.close()
        assert await gathered == b"a"
        with pytest.raises(Broken):
            await reply.gather(NEVER)


async def test_gathering_holds_a_bounded_amount():
    size = 2**23
    async with wire([CHUNKED, piece(bytes(size)), END]) as server, aclosing(await server.ask()) as reply:
        sizes = []
        while chunk := await reply.gather(NEVER):
            sizes.append(len(chunk))
    assert sum(sizes) == size and max(sizes) <= size / 4


async def test_tls_checks_the_certificate(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    kind = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes")
    names = ("-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost")
    command = ["openssl", "req", "-x509", *kind, *names, "-keyout", key, "-out", certificate]
    await anyio.run_process(command, stderr=subprocess.DEVNULL)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    async with wire([OK], [OK], [CHUNKED], tls=tls) as server:
        with pytest.raises(NotSent, match="certificate"):
            await server.read()
        monkeypatch.setattr(direct, "ssl_context", lambda: ssl.create_default_context(cafile=certificate))
        assert [await server.read(), await server.read()] == [(200, b"ok")] * 2
        async with aclosing(await server.ask()) as reply:
            gathered = asyncio.ensure_future(reply.gather(NEVER))
            for part in (piece(b"a"), piece(b"b"), END):
                await anyio.wait_all_tasks_blocked()
                server.writer.write(part)
            assert await gathered == b"ab"
        assert server.connections == 1


@pytest.mark.parametrize("kind", [DirectConnections, partial(HttpxConnections, None)], ids=["direct", "httpx"])
async def test_body_is_let_go_once_it_is_sent(kind):
    freed = asyncio.Event()

    class Body(bytes):
        def __del__(self):
            freed.set()

    async with wire([]) as server, aclosing(kind(is_tls=False)) as client:
        sending = asyncio.ensure_future(client.send("POST", server.url, {}, Body(b"{}")))
        await freed.wait()
        assert not sending.done()
        sending.cancel()
        await asyncio.wait([sending])
