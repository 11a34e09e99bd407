"""The last bytes of a peer that leaves come before its FIN, even for a read past the library."""

import contextlib
import ctypes
import errno
import itertools
import os
import select
import shutil
import signal
import socket
import struct
import unittest

from processes import compiled, stop
from support import (
    KIB,
    PRELOADED,
    answer,
    events,
    fork,
    libc,
    move,
    noise,
    own_libc,
    reap,
    rest,
    same,
    take,
)
from tracing import FUTEX, TracedAgent

INPUT = b"the input"


def unseen_rest(sock):
    """What the C library's own read gives up to the end of the stream or a reset."""
    got, piece = b"", ctypes.create_string_buffer(64 * KIB)
    while (length := own_libc.read(sock.fileno(), piece, len(piece))) > 0:
        got += piece.raw[:length]
    return got


def rest_until_reset(sock):
    got = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := sock.recv(64 * KIB):
            got += piece
        raise AssertionError("the reset read as a clean end")
    return got


def by_exit(_):
    os._exit(0)


def by_exec(_):
    os.execv(shutil.which("true"), ["true"])


def by_close(sock):
    sock.close()


def by_shutdown_and_close(sock):
    sock.shutdown(socket.SHUT_WR)
    sock.close()


def by_shutdown_and_exit(sock):
    sock.shutdown(socket.SHUT_WR)
    os._exit(0)


class LastBytes(unittest.TestCase):
    def converse(self, read, sent, leave, has_input=False, hold=lambda _: lambda: None, buffer_size=0):
        """The writer sends and leaves, and then the reader reads. `hold` gives its own undoing."""
        (to_reader, at_reader), (to_writer, at_writer) = socket.socketpair(), socket.socketpair()
        listener = socket.create_server(("127.0.0.1", 0))
        if buffer_size:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_size)

        def be_reader():
            sock = listener.accept()[0]
            answer(sock)
            sock.sendall(INPUT * has_input)
            at_reader.send(b"!"), at_reader.recv(1)
            same(read(sock), sent)

        def be_writer():
            sock = socket.create_connection(listener.getsockname())
            if buffer_size:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer_size)
            move(sock)
            at_writer.recv(1)
            if has_input:
                events(sock, select.POLLIN)
            sock.sendall(sent)
            leave(sock)

        reader, writer = fork(be_reader), fork(be_writer)
        with listener, to_reader, at_reader, to_writer, at_writer:
            to_reader.recv(1)
            release = hold(reader)
            to_writer.send(b"!")
            reap(writer)
            to_reader.send(b"!")
            release()
            reap(reader)

    def test_they_reach_a_reader_that_was_stopped(self):
        def hold(pid):
            stop(pid)
            return lambda: os.kill(pid, signal.SIGCONT)

        ways = by_exit, by_exec, by_close, by_shutdown_and_close
        for leave, length in itertools.product(ways, (100, 900 * KIB)):
            with self.subTest(leave.__name__, length=length):
                self.converse(unseen_rest, noise(length), leave, hold=hold)

    def test_they_arrive_although_a_writer_that_has_half_closed_leaves_input_unread(self):
        for leave in by_shutdown_and_exit, by_shutdown_and_close:
            with self.subTest(leave.__name__):
                self.converse(unseen_rest, noise(100), leave, has_input=True)

    def test_a_writer_that_leaves_input_unread_gives_no_clean_end(self):
        sent = noise(100)

        def read(sock):
            ctypes.set_errno(0)
            got = unseen_rest(sock)
            assert ctypes.get_errno() == errno.ECONNRESET
            return got + sent[len(got) :]

        for leave in by_exit, by_exec, by_close:
            with self.subTest(leave.__name__):
                self.converse(read, sent, leave, has_input=True)

    @unittest.skipUnless(PRELOADED, "TCP's reset discards what it has not sent")
    def test_the_reset_for_unread_input_discards_none_of_them(self):
        ways = (rest_until_reset, by_exit), (rest, by_shutdown_and_exit), (rest, by_shutdown_and_close)
        # The two libraries race with the writer's end.
        for (read, leave), _ in itertools.product(ways, range(20)):
            with self.subTest(leave.__name__):
                self.converse(read, noise(900 * KIB), leave, has_input=True)

    @unittest.skipUnless(PRELOADED, "TCP's reset discards what it has not sent")
    def test_a_greeting_that_stays_unread_in_tcp_discards_none_of_them(self):
        def write(sock, to_reader, leave):
            move(sock, replies=to_reader)
            sock.sendall(noise(900 * KIB))
            leave(sock)

        for leave in by_shutdown_and_exit, by_shutdown_and_close:
            listener = socket.create_server(("127.0.0.1", 0))
            to_reader, to_writer = socket.socketpair()
            with self.subTest(leave.__name__), listener, to_reader, to_writer:
                address = listener.getsockname()
                writer = fork(lambda: write(socket.create_connection(address), to_reader, leave))
                with listener.accept()[0] as sock:
                    sock.sendall(INPUT)
                    while sock.recv(1) == b"?":
                        to_writer.send(b"!")
                    reap(writer)
                    same(rest(sock), noise(900 * KIB))

    def test_an_exec_that_fails_leaves_no_reset_behind(self):
        def leave(sock):
            with self.assertRaises(FileNotFoundError):
                os.execv("/nonexistent", ["nonexistent"])
            same(take(sock, len(INPUT)), INPUT)
            sock.close()

        self.converse(rest, noise(100), leave, has_input=True)

    def test_what_runs_last_in_an_exit_may_still_read_the_input(self):
        with compiled("last_reader", "-shared", "-fPIC") as library:
            for ending in "exit", "quick_exit":

                def leave(sock):
                    ctypes.CDLL(library).read_at_exit(sock.fileno(), len(INPUT))
                    getattr(libc, ending)(0)

                with self.subTest(ending):
                    self.converse(rest, noise(100), leave, has_input=True)

    @unittest.skipUnless(PRELOADED, "TCP's reset discards what it has not sent")
    def test_a_writer_that_leaves_input_unread_does_not_linger(self):
        for leave in by_close, by_exec:

            def linger_and_leave(sock):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600))
                sock.shutdown(socket.SHUT_WR)
                leave(sock)

            with self.subTest(leave.__name__):
                self.converse(rest, noise(900 * KIB), linger_and_leave, has_input=True)

    @unittest.skipUnless(PRELOADED, "TCP's writer would wait for room")
    def test_an_exit_does_not_wait_for_a_reader_with_a_tiny_buffer(self):
        self.converse(rest, noise(900 * KIB), by_exit, buffer_size=4 * KIB)

    @unittest.skipUnless(PRELOADED and FUTEX, "needs the library, on x86-64 or AArch64")
    def test_none_comes_twice_after_an_ordinary_read(self):
        has_read, say = os.pipe()

        def read(sock):
            got = take(sock, 10) + unseen_rest(sock)
            os.write(say, b"!")
            return got

        def hold(pid):
            agent = TracedAgent(pid)
            return lambda: (os.read(has_read, 1), agent.detach())

        self.converse(read, noise(100), by_exit, hold=hold)
