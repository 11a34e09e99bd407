"""A thread that has long heard only from one moved connection still hears of everything else."""

import os
import select
import signal
import socket
import time
import unittest

from support import TIMEOUT, Background, die, reap, same, with_peer


def answer_slowly(sock):
    """Each answer takes longer than a spin, and so is awaited in a sleep."""
    while sock.recv(1) == b"?":
        time.sleep(0.0002)
        sock.sendall(b"!")
    die()


class Interrupted(Exception):
    pass


def interrupt(*_):
    raise Interrupted


class OneStream(unittest.TestCase):
    def setUp(self):
        self.sock, self.pid = with_peer(answer_slowly)
        self.addCleanup(reap, self.pid, -signal.SIGKILL)
        self.addCleanup(self.sock.close)

    def converse(self, wait=lambda: None):
        for _ in range(600):
            self.sock.sendall(b"?")
            wait()
            same(self.sock.recv(1), b"!")

    def test_another_descriptor(self):
        for poller, timeout in (select.poll(), TIMEOUT * 1000), (select.epoll(), TIMEOUT):
            reader, writer = os.pipe()
            poller.register(self.sock, select.POLLIN)
            poller.register(reader, select.POLLIN)
            self.converse(lambda: poller.poll(timeout))  # noqa: B023 (it is called at once)
            Background(lambda fd: (time.sleep(0.001), os.write(fd, b".")), writer)
            self.assertEqual(poller.poll(timeout), [(reader, select.POLLIN)])

    def test_a_change_to_the_set_by_another_thread(self):
        with select.epoll() as poller:
            poller.register(self.sock, select.POLLIN)
            self.converse(lambda: poller.poll(TIMEOUT))
            Background(lambda: (time.sleep(0.001), poller.modify(self.sock, select.POLLOUT)))
            self.assertEqual(poller.poll(TIMEOUT), [(self.sock.fileno(), select.POLLOUT)])

    def test_a_shutdown_by_another_thread(self):
        self.converse()
        Background(lambda: (time.sleep(0.001), self.sock.shutdown(socket.SHUT_RD)))
        same(self.sock.recv(1), b"")

    def test_a_signal(self):
        self.converse()
        self.addCleanup(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt))
        with self.assertRaises(Interrupted):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            self.sock.recv(1)

    def test_a_killed_peer(self):
        self.converse()
        self.sock.sendall(b".")
        same(self.sock.recv(1), b"")
