"""Servers on loopback: FTP, SFTP, and HTTP that counts what it sends and fails on demand.

with serve(folder) as server:
    video = va.VideoArray(server.url("clip.mp4"))
    server.reset()
    server.fail(503, "drop")  # the next two requests
    video[0]
    assert server.requests == 3
"""

import asyncio
import contextlib
import os
import re
import socket
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote, unquote, urlsplit


class Server(ThreadingHTTPServer):
    """Serves the files of a folder, as they are at each request.

    A fault is an HTTP status, a pair of a status and headers, or one of
    "drop"   close the connection without a reply
    "short"  promise the whole range, send half of it and close
    "less"   answer, correctly, with only the first half of the range
    "shift"  answer with the range that starts one byte later
    "stall"  set `stalled` and send nothing until `release` is set
    """

    request_queue_size = 128
    latency = 0  # seconds before each reply

    def __init__(self, folder, ranges, lengths, etags):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.ranges, self.lengths, self.etags = Path(folder), ranges, lengths, etags
        self.stalled, self.release = threading.Event(), threading.Event()
        self.lock, self.connections = threading.Lock(), set()
        self.edit = lambda headers: None  # may change the headers of each good reply
        self.reset()

    def url(self, name):
        return f"http://127.0.0.1:{self.server_port}/{quote(str(name))}"

    def reset(self):
        """Zero the counts and stop failing."""
        self.requests = self.bytes = 0
        self.log = []  # (path with its query, headers) of each request
        self.always = None  # a fault for every request, or a function of (name, start, stop) that gives one
        self._faults = deque()

    def fail(self, *faults):
        """One fault for each of the next requests. None lets a request pass."""
        self._faults.extend(faults)

    def next_fault(self, *request):
        if self._faults:
            return self._faults.popleft()
        return self.always(*request) if callable(self.always) else self.always

    def handle_error(self, request, client_address):
        """Clients hang up in mid-reply on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path).lstrip("/")
        path = server.folder / name / ("index.html" if name.endswith("/") else "")
        found = ".." not in name.split("/") and path.is_file()
        size = path.stat().st_size if found else 0
        asked = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(asked[1]), min(size, int(asked[2] or size) + 1)) if asked else (0, size)
        with server.lock:
            server.requests += 1
            server.log.append((self.path, self.headers))
            fault = server.next_fault(name, start, stop)
        time.sleep(server.latency)
        if fault == "stall":
            server.stalled.set()
            server.release.wait()
        if fault in ("stall", "drop"):
            self.close_connection = True
            return
        if isinstance(fault, tuple):
            return self._begin(fault[0], {"Content-Length": 0, **fault[1]})
        if isinstance(fault, int) or not found:
            return self._begin(fault if isinstance(fault, int) else 404, {"Content-Length": 0})
        if asked and start >= size:
            return self._begin(416, {"Content-Length": 0, "Content-Range": f"bytes */{size}"})
        if asked and fault == "less":
            stop -= (stop - start) // 2
        if asked and fault == "shift":
            start, stop = start + 1, min(size, stop + 1)
        headers = {"ETag": f'"{size}-{path.stat().st_mtime_ns}"'} if server.etags else {}
        if asked:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        server.edit(headers)
        if server.lengths:
            headers["Content-Length"] = stop - start
        if fault == "short" or not server.lengths:
            self.close_connection = True
        self._begin(206 if asked else 200, headers)
        if self.command == "GET":
            self._send(path, start, (start + stop) // 2 if fault == "short" else stop)

    do_HEAD = do_GET

    def _begin(self, status, headers):
        self.send_response(status)
        for key, value in headers.items():
            self.send_header(key, str(value))
        self.end_headers()

    def _send(self, path, start, stop):
        with open(path, "rb") as file:
            file.seek(start)
            data = file.read(stop - start)
        with self.server.lock:  # counted first, so that a client with its reply sees the count
            self.server.bytes += len(data)
        self.wfile.write(data)

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serve(folder, *, ranges=True, lengths=True, etags=True):
    """Without `ranges` it ignores Range; without `lengths` or `etags` it leaves out those headers."""
    with Server(folder, ranges, lengths, etags) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()
            thread.join()
            for connection in list(server.connections):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def ftp(folder):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

        def on_connect(self):
            sockets.append(self.socket)

    def run():
        while not done.is_set():
            server.serve_forever(0.01, blocking=False, handle_exit=False)
        server.close_all()

    def drop():
        while sockets:
            with contextlib.suppress(OSError):
                sockets.pop().shutdown(2)

    Handler.authorizer.add_user("me", "secret", str(folder), "elradfmw")
    server, sockets, done = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), [], threading.Event()
    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        yield SimpleNamespace(root=f"ftp://me:secret@127.0.0.1:{server.address[1]}", drop=drop, options={})
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def sftp(folder):
    import asyncssh

    class Server(asyncssh.SSHServer):
        def connection_made(self, connection):
            connections.append(connection)

        def password_auth_supported(self):
            return True

        def validate_password(self, user, password):
            return password == "secret"

    class Files(asyncssh.SFTPServer):
        def map_path(self, path):  # older fsspec sends "//name", which asyncssh maps outside the folder
            return super().map_path(b"/" + path.lstrip(b"/"))

    async def listen():
        key = asyncssh.generate_private_key("ssh-ed25519")
        files = lambda channel: Files(channel, os.fsencode(folder))  # noqa: E731
        return await asyncssh.listen(
            "127.0.0.1", 0, server_factory=Server, server_host_keys=[key], sftp_factory=files
        )

    async def abort():
        while connections:
            connections.pop().abort()

    def drop():
        asyncio.run_coroutine_threadsafe(abort(), loop).result()

    loop, connections = asyncio.new_event_loop(), []
    threading.Thread(target=loop.run_forever, daemon=True).start()
    server = asyncio.run_coroutine_threadsafe(listen(), loop).result()
    try:
        options = {"look_for_keys": False, "allow_agent": False}
        yield SimpleNamespace(
            root=f"sftp://me:secret@127.0.0.1:{server.get_port()}", drop=drop, options=options
        )
    finally:
        drop()
        loop.call_soon_threadsafe(server.close)
        loop.call_soon_threadsafe(loop.stop)
