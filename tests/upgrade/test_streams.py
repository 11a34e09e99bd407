"""A connection behaves as TCP does while it moves, once it has moved, and when it ends."""

import contextlib
import ctypes
import fcntl
import os
import random
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import termios
import time
import unittest

from support import (
    KIB,
    MIB,
    PLAIN,
    PRELOADED,
    TIMEOUT,
    Background,
    answer,
    die,
    events,
    eventually,
    fill,
    fork,
    fresh_pair,
    libc,
    move,
    move_both,
    moved_pair,
    noise,
    reap,
    rest,
    same,
    take,
    tcp_counts,
    with_peer,
)


class Moving(unittest.TestCase):
    def test_both_directions_stream_there_and_back(self):
        def pour(sock, seed):
            rng, sent = random.Random(seed), 0
            leaves_at = rng.randrange(6 * MIB)
            while piece := noise(min(rng.choice([1, 90, 3000, 70_000]), 4 * MIB - sent), sent):
                sock.sendall(piece)
                if sent <= leaves_at < sent + len(piece):
                    libc.dprintf(sock.fileno(), b"")
                sent += len(piece)
            sock.shutdown(socket.SHUT_WR)

        def sip(sock):
            got = bytearray()
            with select.epoll() as epoll:
                epoll.register(sock, select.EPOLLIN | select.EPOLLET)
                while epoll.poll(20):
                    with contextlib.suppress(BlockingIOError):
                        while piece := sock.recv(20_000, socket.MSG_DONTWAIT):
                            got += piece
                        break
            return bytes(got)

        for seed in range(int(os.environ.get("ROUNDS", "20"))):
            pair = fresh_pair()
            writers = [Background(pour, sock, 2 * seed + side) for side, sock in enumerate(pair)]
            for reader in [Background(rest, pair[0]), Background(sip, pair[1])]:
                same(reader.result(), noise(4 * MIB))
            for writer in writers:
                writer.result()

    def test_one_direction_moves_while_a_thread_sleeps_on_the_other(self):
        near, far = fresh_pair()
        sleeper = Background(near.recv, 4)

        def is_bypassed():
            before = tcp_counts(far)
            near.sendall(noise(30 * KIB))
            same(take(far, 30 * KIB), noise(30 * KIB))
            return tcp_counts(far) == before or not PRELOADED

        eventually(is_bypassed)
        far.sendall(b"wake")
        same(sleeper.result(), b"wake")

    def test_a_stream_has_moved_by_its_first_mebibyte(self):
        data = noise(9 * MIB)

        def at_once(sock):
            sock.sendall(data)

        def in_pieces(sock):
            for start in range(0, len(data), 4096):
                sock.sendall(data[start : start + 4096])

        def polling(sock):
            sock.settimeout(TIMEOUT)
            sock.sendall(data)

        def from_a_file(sock):
            with tempfile.TemporaryFile() as file:
                file.write(data)
                file.seek(0)
                sock.sendfile(file)

        def edge_triggered(sock):
            left = memoryview(data)
            with select.epoll() as epoll:
                epoll.register(sock, select.EPOLLOUT | select.EPOLLET)
                while left and epoll.poll(TIMEOUT):
                    with contextlib.suppress(BlockingIOError):
                        left = left[sock.send(left, socket.MSG_DONTWAIT) :]

        def moves_in_time(write):
            def read(sock):
                pieces = iter(lambda: sock.recv(64 * KIB), b"")
                return b"".join(pieces)

            near, far = fresh_pair()
            with near, far:
                reading = Background(read, far)
                write(near)
                near.shutdown(socket.SHUT_WR)
                same(reading.result(), data)
                # One more for the end of the stream.
                return tcp_counts(far)[1] <= MIB + 1 or not PRELOADED

        for write in at_once, in_pieces, polling, from_a_file, edge_triggered:
            # On a loaded host a writer may tire of waiting for its peer.
            eventually(lambda write=write: moves_in_time(write))

    def test_a_writer_goes_on_without_a_peer_that_does_not_read(self):
        near, far = fresh_pair()
        Background(near.sendall, noise(MIB + 100 * KIB)).result()
        same(take(far, MIB + 100 * KIB), noise(MIB + 100 * KIB))

    def test_ipv6_and_mapped_addresses_move(self):
        move_both(*fresh_pair("::1", socket.AF_INET6))
        with socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True) as both:
            move_both(
                socket.create_connection(("127.0.0.1", both.getsockname()[1])), both.accept()[0]
            )

    def test_what_an_inherited_listener_accepts_moves(self):
        script = "import socket, support; support.answer(socket.socket(fileno=0).accept()[0])"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command, folder = [sys.executable, "-Bc", script], os.path.dirname(__file__)
            with subprocess.Popen(command, stdin=listener, cwd=folder):
                move(socket.create_connection(listener.getsockname()))

    def test_a_peer_without_the_library_sees_only_the_programs_bytes(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = f"exec 3<>/dev/tcp/127.0.0.1/{listener.getsockname()[1]}; cat <&3 >&3"
            with subprocess.Popen(["bash", "-c", command], env=PLAIN), listener.accept()[0] as sock:
                for start in range(0, 2 * MIB, 4 * KIB):
                    sock.sendall(noise(4 * KIB, start))
                    same(take(sock, 4 * KIB), noise(4 * KIB, start))
                sock.shutdown(socket.SHUT_WR)
                same(rest(sock), b"")

    @unittest.skipUnless(os.geteuid() == 0 and PRELOADED, "needs root, to become another user")
    def test_a_process_that_is_not_the_owners_is_refused_the_move(self):
        near, far = fresh_pair()

        def serve_as_nobody():
            near.close()
            os.setuid(12345)
            answer(far)

        child = fork(serve_as_nobody)
        far.close()
        for _ in range(600):
            near.sendall(b"?")
            same(near.recv(1), b"!")
            time.sleep(0.0005)
        self.assertEqual(tcp_counts(near), (600, 600))
        near.close()
        reap(child)

    def test_writes_that_the_library_cannot_see_still_arrive(self):
        near, far = moved_pair()
        near.sendall(b"seen,")
        unseen = libc["_IO_fdopen"]
        unseen.restype = ctypes.c_void_p
        file = ctypes.c_void_p(unseen(near.fileno(), b"w"))
        libc.fputs(b"unseen", file)
        libc.fflush(file)
        same(Background(take, far, 11).result(), b"seen,unseen")

    def test_moves_take_none_of_the_programs_descriptors(self):
        def use_them_all():
            limit = len(os.listdir("/proc/self/fd")) + 40
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, 4096))
            self.assertEqual(len([moved_pair() for _ in range(12)]), 12)

        reap(fork(use_them_all))


class Moved(unittest.TestCase):
    def test_peek_and_the_count_of_unread_bytes(self):
        near, far = moved_pair()
        near.sendall(b"abc")
        near.sendall(b"def")
        eventually(lambda: far.recv(99, socket.MSG_PEEK) == b"abcdef")
        same(fcntl.ioctl(far, termios.FIONREAD, bytes(4)), struct.pack("i", 6))
        same(far.recv(6, socket.MSG_WAITALL), b"abcdef")
        self.assertRaises(BlockingIOError, far.recv, 1, socket.MSG_DONTWAIT)

    def test_a_peek_with_waitall_waits_for_the_rest_or_the_end(self):
        near, far = moved_pair()
        near.sendall(b"ab")
        steps = (4, lambda: near.sendall(b"cde"), b"abcd"), (9, near.close, b"abcde")
        for length, more, shown in steps:
            peeking = Background(far.recv, length, socket.MSG_PEEK | socket.MSG_WAITALL)
            time.sleep(0.05)
            more()
            same(peeking.result(), shown)
        same(rest(far), b"abcde")

    def test_urgent_data_keeps_its_place(self):
        near, far = moved_pair()
        near.sendall(b"ahead")
        near.send(b"!", socket.MSG_OOB)
        near.sendall(b"behind")
        self.assertEqual(events(far, select.POLLPRI), select.POLLPRI)
        same(far.recv(1, socket.MSG_OOB), b"!")
        same(far.recv(99), b"ahead")
        same(far.recv(99), b"behind")

    def test_an_edge_triggered_entry_follows_there_and_back(self):
        near, far = fresh_pair()
        with select.epoll() as epoll:
            epoll.register(far, select.EPOLLIN | select.EPOLLET)
            for step in move_both, lambda *_: reap(fork(lambda: far.send(b""))), move_both:
                step(near, far)
                epoll.poll(0.05)
                for _ in range(2):
                    near.sendall(b"x")
                    self.assertEqual(epoll.poll(20), [(far.fileno(), select.EPOLLIN)])
                    self.assertEqual(epoll.poll(0.02), [])
                same(far.recv(9), b"xx")

    def test_sendfile_keeps_its_place(self):
        near, far = moved_pair()
        reader = Background(rest, far)
        with tempfile.TemporaryFile(buffering=0) as file, near:
            file.write(noise(2 * MIB))
            near.sendall(b"<")
            near.sendfile(file, 1)
            near.sendall(b">")
        same(reader.result(), b"<" + noise(2 * MIB - 1, 1) + b">")

    def test_a_duplicate_outlives_the_original(self):
        near, far = moved_pair()
        copy = near.dup()
        near.close()
        move_both(copy, far)


class Ending(unittest.TestCase):
    def test_half_close(self):
        near, far = moved_pair()
        near.sendall(b"last")
        near.shutdown(socket.SHUT_WR)
        self.assertRaises(BrokenPipeError, near.send, b"x")
        self.assertEqual(events(far, select.POLLRDHUP), select.POLLRDHUP)
        same(rest(far), b"last")
        far.sendall(b"reply")
        far.close()
        same(rest(near), b"reply")

    def test_shutdown_wakes_a_reader(self):
        near, _far = moved_pair()
        reader = Background(near.recv, 1)
        time.sleep(0.05)
        near.shutdown(socket.SHUT_RDWR)
        same(reader.result(), b"")

    def test_written_bytes_outlive_their_writer(self):
        for leave, code in (
            (die, -signal.SIGKILL),
            (lambda: os._exit(3), 3),
            (lambda: libc.exit(4), 4),
        ):
            sock, peer = with_peer(
                lambda sock, leave=leave: (sock.sendall(noise(MIB // 2)), leave())
            )
            reap(peer, code)
            same(rest(sock), noise(MIB // 2))

    def test_leaving_bytes_unread_resets(self):
        for leave, code in (socket.socket.close, 0), (lambda _: die(), -signal.SIGKILL):

            def leave_unread(sock, leave=leave):
                events(sock, select.POLLIN)
                sock.sendall(b"last words")
                leave(sock)

            sock, peer = with_peer(leave_unread)
            sock.sendall(b"unread")
            reap(peer, code)
            same(take(sock, 10), b"last words")
            self.assertRaises(ConnectionResetError, sock.recv, 1)
            self.assertRaises(BrokenPipeError, sock.send, b"x")
            same(sock.recv(1), b"")

    def test_close_does_not_wait_for_a_stopped_peer(self):
        count, tell = os.pipe()
        sock, peer = with_peer(lambda sock: same(rest(sock), noise(int(os.read(count, 20)))))
        os.kill(peer, signal.SIGSTOP)
        os.waitpid(peer, os.WUNTRACED)
        os.write(tell, b"%d" % fill(sock))
        Background(sock.close).result()
        os.kill(peer, signal.SIGCONT)
        reap(peer)

    def test_an_exit_handler_can_still_talk(self):
        script = (
            "import atexit, socket, sys, support\n"
            "sock = socket.create_connection(('127.0.0.1', int(sys.argv[1])))\n"
            "support.answer(sock)\n"
            "atexit.register(lambda: sock.sendall(sock.recv(9)))"
        )
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = [sys.executable, "-Bc", script, str(listener.getsockname()[1])]
            with (
                subprocess.Popen(command, cwd=os.path.dirname(__file__)),
                listener.accept()[0] as sock,
            ):
                move(sock)
                sock.sendall(b"bye")
                same(rest(sock), b"bye")
