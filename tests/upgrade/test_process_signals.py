"""Signal handlers, jumps, forks and stopped peers neither hang a program nor disturb its bytes."""

import ctypes
import os
import select
import signal
import unittest

from processes import compiled, isolated, needs_many_descriptors, run_client, stop
from support import KIB, Background, events, fork, libc, noise, reap, same, take, with_peer


class Handlers(unittest.TestCase):
    def test_close_may_interrupt_malloc(self):
        run_client("handler_in_malloc", "close")

    def test_send_may_interrupt_malloc(self):
        run_client("handler_in_malloc", "send")

    def test_one_that_holds_up_malloc_may_use_a_socket_while_another_thread_waits_for_that(self):
        for job in ("fork", "forkpty", "daemon", "move"):
            with self.subTest(job):
                run_client("handler_holds_up_malloc", job)

    def test_a_connection_moves_after_a_jump_out_of_a_read(self):
        run_client("jump_out_of_read")

    def test_a_thread_is_cancelled_although_that_is_asynchronous(self):
        for way in 4 * ("jump", "handler", "asked"):
            with self.subTest(way):
                run_client("cancel_asynchronously", way)


class Forks(unittest.TestCase):
    def test_a_child_of_clone_writes_in_its_turn(self):
        run_client("clone_writer")

    def test_another_librarys_hook_may_wait_for_a_thread_that_uses_a_socket(self):
        with compiled("guarded_library", "-shared", "-fPIC") as library:
            run_client("fork_while_guarded", flags=["-Wl,--no-as-needed", library])

    @needs_many_descriptors
    def test_children_reach_exec_while_other_threads_accept(self):
        run_client("fork_while_accepting", SDP_UPGRADE_AFTER="0")


def write_by_stdio(sock):
    file = ctypes.c_void_p(libc.fdopen(os.dup(sock.fileno()), b"w"))
    libc.fputs(b"middle", file)
    assert libc.fclose(file) == 0


def write_by_child(sock):
    reap(fork(lambda: sock.sendall(b"middle")))


def write_by_shell(sock):
    sock.set_inheritable(True)
    assert os.system(f"bash -c 'printf middle >&{sock.fileno()}'") == 0


class StoppedPeers(unittest.TestCase):
    def check_while_stopped(self, write_middle):
        """Each end has unread bytes, and the peer goes on only when the writes have returned."""
        wanted = noise(20 * KIB) + b"middle" + b"last"

        def greet_and_echo(sock):
            sock.sendall(b"greeting")
            sock.sendall(take(sock, len(wanted)))

        sock, peer = with_peer(greet_and_echo)
        events(sock, select.POLLIN)
        stop(peer)
        sock.sendall(noise(20 * KIB))
        Background(write_middle, sock).result()
        Background(sock.sendall, b"last").result()
        os.kill(peer, signal.SIGCONT)
        same(take(sock, 8 + len(wanted)), b"greeting" + wanted)
        reap(peer)

    @isolated
    def test_stdio_does_not_wait_for_one(self):
        self.check_while_stopped(write_by_stdio)

    @isolated
    def test_a_forked_writer_does_not_wait_for_one(self):
        self.check_while_stopped(write_by_child)

    @isolated
    def test_a_shell_that_writes_does_not_wait_for_one(self):
        self.check_while_stopped(write_by_shell)

    @isolated
    def test_a_shell_that_only_inherits_the_socket_does_not_wait_for_one(self):
        sock, peer = with_peer(lambda sock: sock.sendall(take(sock, 100 * KIB)))
        sock.set_inheritable(True)
        stop(peer)
        self.assertEqual(Background(os.system, "true").result(), 0)
        os.kill(peer, signal.SIGCONT)
        sock.sendall(noise(100 * KIB))
        same(take(sock, 100 * KIB), noise(100 * KIB))
        reap(peer)
