"""Run as a program: listens on a port in another process's network namespace, and hands the socket back.

Only a process with one thread may enter a user namespace, so the run cannot do this itself. It imports only the stdlib.
"""

import ctypes
import fcntl
import os
import socket
import sys

_NS_GET_USERNS = 0xB701


def _main(pid: int, port: int, channel: int) -> None:
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    libc = ctypes.CDLL(None, use_errno=True)
    for namespace in (fcntl.ioctl(network, _NS_GET_USERNS), network):
        if libc.setns(namespace, 0):
            sys.exit(os.strerror(ctypes.get_errno()))
    listener = socket.create_server(("", port))
    socket.send_fds(socket.socket(fileno=channel), [b"\0"], [listener.fileno()])


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
