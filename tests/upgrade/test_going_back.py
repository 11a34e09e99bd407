"""Going back to TCP loses nothing, whatever the peer does meanwhile and whatever the buffers are."""

import ctypes
import os
import platform
import select
import signal
import socket
import time
import unittest

from processes import NOBODY, isolated
from support import (
    KIB,
    MIB,
    PRELOADED,
    answer,
    die,
    events,
    eventually,
    fill,
    fork,
    fresh_pair,
    libc,
    move,
    moved_pair,
    noise,
    reap,
    rest,
    same,
    take,
    tcp_counts,
    with_peer,
)


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)


def need_the_kernel(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)


class StoppedReader(unittest.TestCase):
    def take_back(self, length, read):
        """The peer goes on with read(sock, count) after bytes were taken back and more were sent."""
        go, let_go = os.pipe()

        def read_later(sock):
            os.read(go, 1)
            read(sock, length + 10)

        sock, pid = with_peer(read_later)
        stop(pid)
        for start in range(0, length, 7001):
            sock.sendall(noise(min(7001, length - start), start))
        need_the_kernel(sock)
        sock.sendall(noise(10, length))
        os.write(let_go, b"!")
        os.kill(pid, signal.SIGCONT)
        reap(pid)

    def test_it_reads_each_byte_once(self):
        for length in 1, 5 * KIB, 100 * KIB, MIB:
            self.take_back(length, lambda sock, count: same(take(sock, count), noise(count)))

    def test_its_child_finds_them_in_the_kernel(self):
        def read_in_child(sock, count):
            same(take(sock, 3), noise(3))
            reap(fork(lambda: same(take(sock, count - 3), noise(count - 3, 3))))

        self.take_back(100 * KIB, read_in_child)

    def test_what_it_has_only_peeked_at_is_taken_back_too(self):
        for pieces, length in (95, 1), (40, 5 * KIB):
            total = pieces * length

            def peek_and_stop(sock, total=total):
                same(sock.recv(total, socket.MSG_PEEK | socket.MSG_WAITALL), noise(total))
                os.kill(os.getpid(), signal.SIGSTOP)
                same(take(sock, total + 10), noise(total + 10))

            sock, pid = with_peer(peek_and_stop)
            for start in range(0, total, length):
                sock.sendall(noise(length, start))
            os.waitpid(pid, os.WUNTRACED)
            reap(fork(lambda sock=sock, total=total: sock.sendall(noise(10, total))))
            os.kill(pid, signal.SIGCONT)
            reap(pid)

    def test_one_that_was_stopped_inside_a_read_skips_what_it_got_first(self):
        # Its read and its library's thread go on together, and either may be first.
        for _ in range(3):
            sock, pid = with_peer(lambda sock: same(take(sock, 50 * KIB), noise(50 * KIB)))
            time.sleep(0.05)
            stop(pid)
            sock.sendall(noise(40 * KIB))
            need_the_kernel(sock)
            sock.sendall(noise(10 * KIB, 40 * KIB))
            os.kill(pid, signal.SIGCONT)
            reap(pid)


class DeadPeer(unittest.TestCase):
    def lose_peer(self):
        """Only the way to the peer has moved, and it dies with bytes unread at both ends."""
        near, far = fresh_pair()

        def write_once_and_read():
            near.close()
            far.sendall(noise(1000))
            while far.recv(1) == b"?":
                pass
            events(far, select.POLLIN)
            die()

        pid = fork(write_once_and_read)
        far.close()
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def has_moved():
            before = tcp_counts(near)[0]
            for _ in range(20):
                near.sendall(b"?")
                time.sleep(0.001)
            return tcp_counts(near)[0] == before or not PRELOADED

        eventually(has_moved)
        near.sendall(b".unread")
        reap(pid, -signal.SIGKILL)
        time.sleep(0.2)
        same(take(near, 1000), noise(1000))
        return near

    def test_what_it_wrote_to_tcp_comes_before_the_reset(self):
        self.assertRaises(ConnectionResetError, self.lose_peer().recv, 1)


class Buffers(unittest.TestCase):
    def test_the_user_timeout_spares_a_slow_reader(self):
        def read_slowly(sock):
            for start in range(0, 4 * MIB, 128 * KIB):
                same(take(sock, 128 * KIB), noise(128 * KIB, start))
                time.sleep(0.1)

        sock, pid = with_peer(read_slowly)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2000)
        sock.sendall(noise(4 * MIB))
        reap(pid)

    @isolated
    def test_a_writer_with_a_small_send_buffer_exits_before_its_peer_reads(self):
        # Loads the modules that connecting needs, which another user may be unable to read.
        fresh_pair()
        # Root may raise a send buffer at will.
        if os.geteuid() == 0:
            os.setuid(NOBODY)
        near, far = fresh_pair()
        count, tell = os.pipe()

        def fill_and_leave():
            far.close()
            answer(near)
            near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 256 * KIB)
            os.write(tell, b"%d" % fill(near))
            near.close()

        pid = fork(fill_and_leave)
        near.close()
        move(far)
        reap(pid)
        same(rest(far), noise(int(os.read(count, 20))))

    @unittest.skipUnless(platform.machine() == "x86_64", "it knows the call's number only there")
    def test_a_raw_vectored_write_keeps_its_place(self):
        near, far = moved_pair()
        middle = ctypes.create_string_buffer(b"2")
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(middle), 1)
        near.sendall(b"1")
        here = ctypes.c_long(-1)
        self.assertEqual(libc.syscall(328, near.fileno(), vector, 1, here, here, 0), 1)
        near.sendall(b"3")
        same(take(far, 3), b"123")
