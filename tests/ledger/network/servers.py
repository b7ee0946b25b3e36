"""The servers of a test world: `servers.py FOLDER`. Each logs what reaches it to FOLDER/log.

It runs in the world's own namespaces, and exits when its stdin closes.
"""

import json
import os
import socket
import ssl
import sys
import threading
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler, ThreadingTCPServer

FOLDER = sys.argv[1]
LOG = os.open(f"{FOLDER}/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
BLOCK = bytes(1 << 20)


def log(kind, **facts):
    os.write(LOG, json.dumps({"kind": kind, **facts}).encode() + b"\n")


class Web(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, *arguments):
        super().__init__(*arguments, directory=f"{FOLDER}/site")

    def setup(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().setup()

    def log_message(self, *_):
        log("request", line=self.requestline, headers=dict(getattr(self, "headers", {})))

    def do_GET(self):
        if self.path.startswith("/redirect?"):
            self.answer(302, b"", Location=self.path.partition("?")[2])
        else:
            super().do_GET()

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers["Transfer-Encoding"] and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        if self.headers["Transfer-Encoding"]:
            self.rfile.readline()
        self.answer(200, b"got %d bytes" % len(body))

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class Counter(StreamRequestHandler):
    """Reads a line with a number of MiB and sends that many, then counts what else comes."""

    def handle(self):
        for _ in range(int(self.rfile.readline() or 0)):
            self.wfile.write(BLOCK)
        count = sum(map(len, iter(lambda: self.rfile.read1(1 << 20), b"")))
        log("counted", bytes=count)
        self.wfile.write(b"%d" % count)


class UsersProxy(StreamRequestHandler):
    """Knows names that nobody else does: it sends everything to the web server."""

    rbufsize = 0

    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n"))
        log("proxied", head=head.decode())
        if not head.startswith(b"CONNECT"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nproxied")
            log("proxied_rest", rest=self.rfile.read().decode())
            return
        with socket.create_connection(("192.0.2.10", 443)) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            start(copy, self.request, server)
            copy(server, self.request)


class Logged:
    daemon_threads = True
    request_queue_size = 1024

    def verify_request(self, request, _):
        log("tcp", to="{}:{}".format(*request.getsockname()))
        return True

    def handle_error(self, *_):
        pass


class WebServer(Logged, ThreadingHTTPServer):
    def server_bind(self):
        # The standard one would look up its own name.
        self.socket.bind(self.server_address)


class RawServer(Logged, ThreadingTCPServer):
    pass


def copy(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def deny_every_name(sock):
    while True:
        query, client = sock.recvfrom(2048)
        log("udp", data=query.decode("latin-1"))
        sock.sendto(query[:2] + b"\x81\x83" + query[4:], client)


def start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def main():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{FOLDER}/server.pem")
    secure = WebServer(("0.0.0.0", 443), Web)
    secure.socket = context.wrap_socket(secure.socket, True, do_handshake_on_connect=False)
    plain = [WebServer(("0.0.0.0", port), Web) for port in (80, 8080)]
    raw = RawServer(("0.0.0.0", 7000), Counter), RawServer(("127.0.0.1", 3128), UsersProxy)
    for server in (secure, *plain, *raw):
        start(server.serve_forever)
    names = socket.socket(type=socket.SOCK_DGRAM)
    names.bind(("192.0.2.53", 53))
    start(deny_every_name, names)
    print("ready", flush=True)
    sys.stdin.read()


main()
