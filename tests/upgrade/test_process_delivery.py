"""What a program can learn about a moved connection's delivery and state is what TCP would say."""

import ctypes
import os
import signal
import socket
import struct
import tempfile
import termios
import time
import unittest
from pathlib import Path

from processes import (
    converse,
    converse_until_moved,
    count_of,
    dial,
    fill_to_the_brim,
    isolated,
    server,
    set_linger,
    stop,
)
from support import (
    KIB,
    MIB,
    Background,
    eventually,
    fresh_pair,
    libc,
    move_both,
    moved_pair,
    noise,
    reap,
    rest,
    same,
    take,
    with_peer,
)

SIOCOUTQ, SIOCOUTQNSD = termios.TIOCOUTQ, 0x894B
TCP_INQ = 36
FIN_WAIT2, CLOSE_WAIT = 5, 8


def state_of(sock):
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 8)[0]


def milliseconds_since_data(sock):
    """TCP_INFO's tcpi_last_data_sent and tcpi_last_data_recv."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 56)
    return struct.unpack_from("I4xI", info, 44)


class Queues(unittest.TestCase):
    @isolated
    def test_every_byte_is_counted_at_one_end_until_it_is_read(self):
        near, far = moved_pair()
        sent = fill_to_the_brim(near)
        self.assertGreater(count_of(near, SIOCOUTQNSD), 0)
        self.assertIn(count_of(near, SIOCOUTQ), range(1, sent + 1))
        self.assertGreaterEqual(count_of(near, SIOCOUTQ) + count_of(far, termios.FIONREAD), sent)
        self.assertEqual(len(take(far, sent)), sent)
        eventually(lambda: count_of(near, SIOCOUTQ) == 0)
        self.assertEqual((count_of(near, SIOCOUTQNSD), count_of(far, termios.FIONREAD)), (0, 0))

    @isolated
    def test_tcp_inq_says_what_each_read_leaves(self):
        near, far = fresh_pair()
        far.setsockopt(socket.IPPROTO_TCP, TCP_INQ, 1)
        move_both(near, far)
        near.sendall(noise(500))
        eventually(lambda: count_of(far, termios.FIONREAD) == 500)
        for start, length in (0, 120), (120, 380):
            data, notes, _, _ = far.recvmsg(length, socket.CMSG_SPACE(4))
            same(data, noise(length, start))
            left = struct.pack("i", 500 - start - length)
            self.assertEqual(notes, [(socket.IPPROTO_TCP, TCP_INQ, left)])

    @isolated
    def test_a_client_can_write_as_much_as_tcp_holds_before_it_reads(self):
        if int(Path("/proc/sys/net/ipv4/tcp_wmem").read_text().split()[2]) < 4 * MIB:
            self.skipTest("this host's send buffers are smaller than Linux's default")
        with server() as port:
            sock = converse_until_moved(dial(port))
            Background(sock.sendall, noise(3900 * KIB)).result()
            same(take(sock, 3900 * KIB), noise(3900 * KIB))


class Lingering(unittest.TestCase):
    @isolated
    def test_close_waits_until_the_peer_has_taken_the_bytes(self):
        near, far = moved_pair()
        sent = fill_to_the_brim(near)
        set_linger(near, 600)
        closing = Background(near.close)
        closing.join(0.5)
        self.assertTrue(closing.is_alive(), "close did not wait")
        same(rest(far), noise(sent))
        closing.result()

    @isolated
    def test_close_gives_up_at_its_time_and_the_bytes_still_arrive(self):
        near, far = moved_pair()
        sent = fill_to_the_brim(near)
        set_linger(near, 1)
        start = time.monotonic()
        Background(near.close).result()
        self.assertGreater(time.monotonic() - start, 0.9)
        same(rest(far), noise(sent))


class States(unittest.TestCase):
    @isolated
    def test_a_half_close_shows_at_both_ends(self):
        near, far = moved_pair()
        near.shutdown(socket.SHUT_WR)
        same(far.recv(1), b"")
        eventually(lambda: (state_of(near), state_of(far)) == (FIN_WAIT2, CLOSE_WAIT))
        far.sendall(b"reply")
        same(take(near, 5), b"reply")

    @isolated
    def test_a_half_close_shows_although_a_stopped_peer_has_bytes_to_read(self):
        sock, peer = with_peer(lambda sock: same(take(sock, 9), b"unread"))
        stop(peer)
        sock.sendall(b"unread")
        sock.shutdown(socket.SHUT_WR)
        eventually(lambda: state_of(sock) == FIN_WAIT2)
        os.kill(peer, signal.SIGCONT)
        reap(peer)

    @isolated
    def test_the_time_since_data_starts_again_with_each_exchange(self):
        with server() as port:
            sock = converse_until_moved(dial(port))
            for _ in range(60):
                time.sleep(0.025)
                start = time.monotonic()
                converse(sock, 1)
            ages = milliseconds_since_data(sock)
            self.assertLess(max(ages), (time.monotonic() - start) * 1000 + 750)


class Transfers(unittest.TestCase):
    @isolated
    def test_a_truncating_read_of_everything_skips_just_that_much(self):
        near, far = moved_pair()
        length, flags = 2 * MIB + 12_345, socket.MSG_TRUNC | socket.MSG_WAITALL
        writer = Background(near.sendall, noise(length + 50))
        self.assertEqual(libc.recv(far.fileno(), None, ctypes.c_size_t(length), int(flags)), length)
        same(take(far, 50), noise(50, length))
        writer.result()

    @isolated
    def test_sendfile_reads_a_file_that_is_open_for_direct_io(self):
        near, far = moved_pair()
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(noise(48 * KIB))
            try:
                source = os.open(file.name, os.O_RDONLY | os.O_DIRECT)
            except OSError:
                self.skipTest("the temporary directory has no O_DIRECT")
        self.assertEqual(os.sendfile(near.fileno(), source, 8 * KIB, 40 * KIB), 40 * KIB)
        same(take(far, 40 * KIB), noise(40 * KIB, 8 * KIB))
