"""An end whose peer stops during going back loses no write, and still finds the end of the stream."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import struct
import time
import unittest

from support import (
    PRELOADED,
    Background,
    answer,
    fork,
    move,
    noise,
    own_libc,
    reap,
    rest,
    same,
    with_peer,
)
from tracing import ANY_THREAD, FUTEX, PTRACE_SYSCALL, TracedAgent


def kill_if_alive(pidfd):
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(pidfd, signal.SIGKILL)
    os.close(pidfd)


def has_kernel_seen_fin(sock):
    entry = ctypes.create_string_buffer(struct.pack("ihh", sock.fileno(), select.POLLRDHUP, 0))
    return own_libc.poll(entry, 1, 0) == 1


@unittest.skipUnless(PRELOADED and FUTEX, "needs the library, on x86-64 or AArch64")
class Withdrawal(unittest.TestCase):
    def start(self, body):
        pid = fork(body)
        self.addCleanup(kill_if_alive, os.pidfd_open(pid))
        return pid

    def test_a_write_arrives_although_it_crosses_and_its_writer_is_killed(self):
        (to_reader, at_reader), (to_writer, at_writer) = socket.socketpair(), socket.socketpair()
        listener = socket.create_server(("127.0.0.1", 0))

        def read():
            sock = listener.accept()[0]
            answer(sock)
            at_reader.send(b"!"), at_reader.recv(1)
            returning = Background(sock.setsockopt, socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            same(rest(sock), noise(int(at_reader.recv(20))))
            returning.result()

        def write():
            sock = socket.create_connection(listener.getsockname())
            move(sock)
            for sent in range(1000):
                at_writer.send(b"!"), at_writer.recv(1)
                sock.sendall(noise(1, sent))

        reader, writer = self.start(read), self.start(write)
        to_reader.recv(1), to_writer.recv(1)
        silent, withdrawing = TracedAgent(writer), TracedAgent(reader)
        to_reader.send(b"!")
        sent, began = 0, time.monotonic()
        while withdrawing.request(PTRACE_SYSCALL) and (not sent or time.monotonic() < began + 1):
            # It wakes often, and has other calls to make only when its half second is over.
            if not sent and time.monotonic() > began + 0.4 and not withdrawing.is_at_sleep():
                to_writer.send(b"!"), to_writer.recv(1)
                sent = 1
        withdrawing.detach()
        os.kill(writer, signal.SIGKILL)
        os.waitpid(silent.id, ANY_THREAD)
        reap(writer, -signal.SIGKILL)
        to_reader.send(b"%d" % sent)
        reap(reader)
        self.assertEqual(sent, 1)

    def test_the_end_stays_readable_wherever_its_sender_is_stopped(self):
        to_sender, at_sender = socket.socketpair()

        def half_close(sock):
            # While these bytes are unread, the FIN has to wait.
            sock.sendall(b"last")
            sock.shutdown(socket.SHUT_WR)
            at_sender.send(b"!"), at_sender.recv(1)

        sock, sender = with_peer(half_close)
        with sock:
            to_sender.recv(1)
            agent = TracedAgent(sender)
            try:
                same(rest(sock), b"last")
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
                while not has_kernel_seen_fin(sock):
                    self.assertTrue(agent.request(PTRACE_SYSCALL))
                    # The library here has time to take what the sender has signalled.
                    time.sleep(0.002)
                    same(sock.recv(1, socket.MSG_DONTWAIT), b"")
            finally:
                agent.detach()
                to_sender.send(b"!")
        reap(sender)
