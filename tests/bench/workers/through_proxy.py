"""A client of the test world's counting server: `NAME COUNT` prints one figure.

It goes through the proxy that HTTPS_PROXY names, if there is one.
"""

import os
import socket
import statistics
import sys
import time
from base64 import b64encode
from urllib.parse import urlsplit

_HOST, _PORT = "listed.test", 7000
_PROXY = urlsplit(os.environ.get("HTTPS_PROXY", ""))


def _connected():
    if not _PROXY.port:
        return socket.create_connection((_HOST, _PORT))
    sock = socket.create_connection((_PROXY.hostname, _PROXY.port))
    login = b64encode(f"{_PROXY.username}:{_PROXY.password}".encode()).decode()
    head = f"CONNECT {_HOST}:{_PORT} HTTP/1.1\r\nProxy-Authorization: Basic {login}\r\n\r\n"
    sock.sendall(head.encode())
    assert b" 200 " in (reply := sock.recv(4096)), reply
    return sock


def _fetch(mebibytes, space):
    """Seconds."""
    began, count = time.perf_counter(), 0
    with _connected() as sock:
        sock.sendall(b"%d\n" % mebibytes)
        sock.shutdown(socket.SHUT_WR)
        while more := sock.recv_into(space):
            count += more
    assert count == (mebibytes << 20) + 1
    return time.perf_counter() - began


def connect(count):
    """Milliseconds for a connection that carries one byte."""
    return statistics.median(_fetch(0, bytearray(16)) for _ in range(count)) * 1000


def download(mebibytes):
    """MB a second."""
    return (mebibytes << 20) / _fetch(mebibytes, bytearray(1 << 20)) / 1e6


if __name__ == "__main__":
    print({"connect": connect, "download": download}[sys.argv[1]](int(sys.argv[2])))
