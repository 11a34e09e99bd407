"""Connections that have moved, processes, and a stream in which any lost piece shows."""

import contextlib
import ctypes
import os
import random
import select
import signal
import socket
import struct
import sys
import threading
import time
import traceback

PRELOADED = "libsdp_preload" in os.environ.get("LD_PRELOAD", "")
PLAIN = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
TIMEOUT = 20
KIB, MIB = 1 << 10, 1 << 20

libc = ctypes.CDLL(None, use_errno=True)
libc.fdopen.restype = ctypes.c_void_p
# Its functions go round a preloaded library.
own_libc = ctypes.CDLL("libc.so.6", use_errno=True)

NOISE = random.Random(1).randbytes(70_001) * 140


def noise(length, start=0):
    return NOISE[start : start + length]


def take(sock, length):
    """Exactly that many bytes, or fewer at the end of the stream."""
    got = bytearray()
    while len(got) < length and (piece := sock.recv(min(length - len(got), MIB))):
        got += piece
    return bytes(got)


def rest(sock):
    return take(sock, sys.maxsize)


def same(got, wanted):
    assert got == wanted, f"got {len(got)} bytes {got[:12]!r}, not {len(wanted)} {wanted[:12]!r}"


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.002)


def events(sock, wanted, seconds=TIMEOUT):
    poller = select.poll()
    poller.register(sock, wanted)
    return sum(bits for _, bits in poller.poll(seconds * 1000))


def tcp_counts(sock):
    """The bytes that the kernel's socket has sent and received."""
    info, size = ctypes.create_string_buffer(208), ctypes.byref(ctypes.c_uint(208))
    assert own_libc.getsockopt(sock.fileno(), socket.IPPROTO_TCP, socket.TCP_INFO, info, size) == 0
    return struct.unpack_from("Q", info, 200)[0], struct.unpack_from("Q", info, 128)[0]


def answer(sock):
    """The peer's part in move()."""
    while sock.recv(1) == b"?":
        sock.sendall(b"!")


def move(sock, replies=None):
    """Talks to answer() until neither direction uses TCP. The replies may come on another socket."""

    def is_bypassed():
        before = tcp_counts(sock)
        for _ in range(20):
            sock.sendall(b"?")
            same((replies or sock).recv(1), b"!")
        return tcp_counts(sock) == before or not PRELOADED

    eventually(is_bypassed)
    sock.sendall(b".")


class Background(threading.Thread):
    def __init__(self, call, *arguments):
        super().__init__(daemon=True)
        self.call, self.outcome = lambda: call(*arguments), None
        self.start()

    def run(self):
        try:
            self.outcome = (self.call(), None)
        except Exception as error:  # noqa: BLE001 (result() raises it)
            self.outcome = (None, error)

    def result(self):
        self.join(TIMEOUT)
        value, error = self.outcome or (None, TimeoutError("the thread is stuck"))
        if error:
            raise error
        return value


def move_both(near, far):
    answering = Background(answer, far)
    move(near)
    answering.result()


def fresh_pair(host="127.0.0.1", family=socket.AF_INET):
    with socket.create_server((host, 0), family=family) as listener:
        return socket.create_connection(listener.getsockname()[:2]), listener.accept()[0]


def moved_pair():
    pair = fresh_pair()
    move_both(*pair)
    return pair


def fork(body):
    if pid := os.fork():
        return pid
    signal.alarm(3 * TIMEOUT)
    try:
        body()
    except BaseException:  # noqa: BLE001 (the child must not return)
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def reap(pid, code=0):
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == code


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def with_peer(body):
    """A moved connection whose other end is in a new process, which runs body(sock)."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            sock = listener.accept()[0]
            answer(sock)
            body(sock)

        pid = fork(serve)
        sock = socket.create_connection(listener.getsockname())
    move(sock)
    return sock, pid


def fill(sock):
    """Sends noise until the socket is full, and gives the count."""
    sent = 0
    with contextlib.suppress(BlockingIOError):
        while piece := noise(50_000, sent):
            sent += sock.send(piece, socket.MSG_DONTWAIT)
    return sent
