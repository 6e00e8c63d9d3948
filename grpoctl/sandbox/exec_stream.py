"""Makes the WebSocket of a Kubernetes exec look like a plain socket to the command's stdin and stdout."""

import contextlib
import select
import socket
import threading
from typing import Any

from .supervised import Link

STDIN, STDOUT = b"\0", b"\1"
"""Each message starts with its channel. The others carry stderr and the exit status."""
BINARY, CLOSE = 2, 8
PING_SECONDS = 20.0


def bridge(websocket: Any) -> Link:
    ours, theirs = socket.socketpair()
    errors = bytearray()

    def carry() -> None:
        try:
            _relay(websocket, theirs, errors)
        except Exception as error:  # Whatever broke the stream, the other side must hear of it.
            errors.extend(f" {error}".encode())
        finally:
            theirs.close()
            with contextlib.suppress(Exception):
                websocket.close(timeout=1)

    thread = threading.Thread(target=carry, name="exec stream", daemon=True)
    thread.start()

    def end() -> str:
        with contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)
        thread.join(5)
        return errors.decode(errors="replace").strip()

    return Link(ours, end)


def _relay(websocket: Any, plain: socket.socket, errors: bytearray) -> None:
    """Relay both directions on one thread, as TLS needs. Only one side speaks at a time, so neither blocks."""
    while True:
        # Bytes that TLS has already decrypted do not wake select.
        buffered = getattr(websocket.sock, "pending", int)()
        ready = [websocket.sock] if buffered else _readable(websocket.sock, plain)
        if not ready:
            websocket.ping()  # Load balancers drop a connection that is quiet while the model thinks.
        if plain in ready:
            if not (data := plain.recv(1 << 16)):
                return
            websocket.send_binary(STDIN + data)
        if websocket.sock in ready:
            opcode, message = websocket.recv_data(control_frame=True)
            if opcode == CLOSE:
                return
            if opcode == BINARY and message.startswith(STDOUT):
                plain.sendall(message[1:])
            elif opcode == BINARY:
                errors[:] = (errors + message[1:])[-2000:]


def _readable(*sockets: socket.socket) -> list[socket.socket]:
    poll = select.poll()  # `select.select` fails in a process with over 1,024 open files.
    for each in sockets:
        poll.register(each, select.POLLIN)
    numbers = dict(poll.poll(1000 * PING_SECONDS))
    return [each for each in sockets if each.fileno() in numbers]
