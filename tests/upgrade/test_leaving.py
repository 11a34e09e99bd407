"""A moved socket that goes to another process, another program or stdio loses nothing."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import subprocess
import time
import unittest

from support import (
    KIB,
    PLAIN,
    Background,
    answer,
    die,
    events,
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
    with_peer,
)


def by_subprocess(sock):
    child = subprocess.Popen(["cat"], stdin=sock, stdout=sock, env=PLAIN)
    return lambda: same(b"%d" % child.wait(), b"0")


def by_posix_spawn(sock):
    actions = [(os.POSIX_SPAWN_DUP2, sock.fileno(), fd) for fd in (0, 1)]
    pid = os.posix_spawnp("cat", ["cat"], PLAIN, file_actions=actions)
    return lambda: reap(pid)


def shell_command(sock):
    sock.set_inheritable(True)
    return f"exec cat <&{sock.fileno()} >&{sock.fileno()}"


def by_execve(sock):
    pid = fork(lambda: os.execvpe("bash", ["bash", "-c", shell_command(sock)], PLAIN))
    return lambda: reap(pid)


def by_execlp(sock):
    pid = fork(lambda: libc.execlp(b"bash", b"bash", b"-c", shell_command(sock).encode(), None))
    return lambda: reap(pid)


def by_passing(sock):
    ours, theirs = socket.socketpair()
    script = (
        "import os, socket\n"
        "fd = socket.recv_fds(socket.socket(fileno=0), 1, 1)[1][0]\n"
        "os.dup2(fd, 0), os.dup2(fd, 1), os.execvp('cat', ['cat'])"
    )
    child = subprocess.Popen(["python3", "-S", "-c", script], stdin=theirs, env=PLAIN)
    socket.send_fds(ours, [b"x"], [sock.fileno()])
    return lambda: same(b"%d" % child.wait(), b"0")


WAYS_TO_CAT = by_subprocess, by_posix_spawn, by_execve, by_execlp, by_passing


class OtherPrograms(unittest.TestCase):
    def test_unread_bytes_reach_a_program_without_the_library(self):
        for start_cat in WAYS_TO_CAT:
            with self.subTest(start_cat.__name__):
                near, far = moved_pair()
                sent = fill(near)
                far.sendall(b"before")
                same(take(far, 7), noise(7))
                join = start_cat(far)
                far.close()
                echo = Background(rest, near)
                near.sendall(noise(5000, sent))
                near.shutdown(socket.SHUT_WR)
                same(echo.result(), b"before" + noise(sent + 5000 - 7, 7))
                near.close()
                join()

    def test_a_half_closed_stream_reaches_it_too(self):
        near, far = moved_pair()
        near.sendall(noise(100 * KIB))
        near.shutdown(socket.SHUT_WR)
        join = by_subprocess(far)
        far.close()
        same(rest(near), noise(100 * KIB))
        join()

    def test_so_do_the_bytes_of_a_peer_that_is_gone(self):
        endings = [(lambda sock: sock.close(), 0), (lambda _: die(), -signal.SIGKILL)]
        for end, code in endings:
            sock, peer = with_peer(
                lambda sock, end=end: (sock.sendall(noise(900 * KIB)), end(sock))
            )
            same(take(sock, 10), noise(10))
            reap(peer, code)
            output = subprocess.run(
                ["cat"], stdin=sock, stdout=subprocess.PIPE, env=PLAIN, check=True
            )
            same(output.stdout, noise(900 * KIB - 10, 10))

    def test_small_socket_buffers_hold_nothing_back_for_good(self):
        near, far = moved_pair()
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 * KIB)
        sent = fill(near)
        join = by_subprocess(far)
        near.shutdown(socket.SHUT_WR)
        far.close()
        same(rest(near), noise(sent))
        join()

    def test_a_full_connection_leaves_while_its_peer_is_not_reading(self):
        near, far = moved_pair()
        sent = fill(far)
        join = Background(by_subprocess, far).result()
        far.close()
        near.shutdown(socket.SHUT_WR)
        same(rest(near), noise(sent))
        join()

    def test_the_process_that_moved_it_becomes_another_program(self):
        def become_cat(sock):
            events(sock, select.POLLIN)
            os.execvpe("bash", ["bash", "-c", shell_command(sock)], PLAIN)

        sock, peer = with_peer(become_cat)
        sock.sendall(noise(60 * KIB))
        same(take(sock, 60 * KIB), noise(60 * KIB))
        sock.close()
        reap(peer)

    def test_a_program_that_does_not_get_the_socket_changes_nothing(self):
        near, far = moved_pair()
        near.sendall(b"unread")
        subprocess.run(["true"], check=True)
        with self.assertRaises(FileNotFoundError):
            os.execv("/nonexistent", ["nothing"])
        same(take(far, 6), b"unread")
        move_both(near, far)


class Stdio(unittest.TestCase):
    def test_a_stream_reads_what_was_unread(self):
        near, far = moved_pair()
        near.sendall(b"one line\n")
        file, line = ctypes.c_void_p(libc.fdopen(os.dup(far.fileno()), b"r")), bytes(20)
        libc.fgets(line, len(line), file)
        same(line.rstrip(b"\0"), b"one line\n")
        libc.fclose(file)

    def test_dprintf_keeps_its_place_and_its_arguments(self):
        near, far = moved_pair()
        near.sendall(b"<")
        libc.dprintf(near.fileno(), b"%d %d %d %d %d %.1f", 1, 2, 3, 4, 5, ctypes.c_double(6.5))
        near.sendall(b">")
        same(take(far, 15), b"<1 2 3 4 5 6.5>")


class Forks(unittest.TestCase):
    def test_parent_and_child_take_turns_and_it_moves_again(self):
        near, far = moved_pair()
        near.sendall(noise(3000))
        same(take(far, 1000), noise(1000))
        far.sendall(b"parent,")
        reap(fork(lambda: (same(take(far, 1000), noise(1000, 1000)), far.sendall(b"child,"))))
        same(take(far, 1000), noise(1000, 2000))
        far.sendall(b"parent")
        same(take(near, 19), b"parent,child,parent")
        move_both(near, far)

    def test_one_process_reads_while_the_other_writes(self):
        sock, peer = with_peer(lambda sock: [sock.sendall(take(sock, KIB)) for _ in range(2000)])
        reader = fork(lambda: same(take(sock, 2000 * KIB), noise(2000 * KIB)))
        sock.sendall(noise(2000 * KIB))
        reap(reader)
        reap(peer)

    def test_the_child_goes_on_when_the_parent_has_left(self):
        def hand_down(sock, leave):
            events(sock, select.POLLIN)
            fork(lambda: (time.sleep(0.1), sock.sendall(take(sock, 6))))
            leave(sock)

        for leave in socket.socket.close, lambda _: os._exit(0), lambda _: libc.exit(0):
            sock, peer = with_peer(lambda sock, leave=leave: hand_down(sock, leave))
            sock.sendall(b"unread")
            same(rest(sock), b"unread")
            reap(peer)

    def test_the_child_goes_on_when_the_parent_is_killed(self):
        def hand_down(sock):
            fork(lambda: (time.sleep(0.2), sock.sendall(b"child"), sock.sendall(take(sock, 2))))
            sock.sendall(b"parent,")
            die()

        sock, peer = with_peer(hand_down)
        same(take(sock, 12), b"parent,child")
        sock.sendall(b"hi")
        same(rest(sock), b"hi")
        reap(peer, -signal.SIGKILL)

    def test_the_child_reads_what_its_killed_parent_has_left_unread(self):
        def hand_down(sock):
            gone, alive = os.pipe()

            def echo():
                os.close(alive)
                os.read(gone, 1)
                sock.sendall(take(sock, 100 * KIB - 3))

            fork(echo)
            same(sock.recv(100 * KIB, socket.MSG_PEEK | socket.MSG_WAITALL), noise(100 * KIB))
            same(take(sock, 3), noise(3))
            die()

        sock, peer = with_peer(hand_down)
        sock.sendall(noise(100 * KIB))
        same(rest(sock), noise(100 * KIB - 3, 3))
        reap(peer, -signal.SIGKILL)

    def test_a_half_close_arrives_although_its_process_is_killed_and_a_child_stays(self):
        go, let_go = os.pipe()

        def hand_down(sock):
            fork(lambda: os.read(go, 1))
            sock.sendall(b"request")
            sock.shutdown(socket.SHUT_WR)
            die()

        sock, peer = with_peer(hand_down)
        reap(peer, -signal.SIGKILL)
        time.sleep(0.1)
        same(Background(rest, sock).result(), b"request")
        os.write(let_go, b"!")

    def test_a_stopped_peer_gets_a_killed_parents_bytes_and_then_the_childs(self):
        def ask_and_stop(sock):
            sock.sendall(b"request")
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.1)
            same(rest(sock), b"from the parent, child")

        go, let_go = os.pipe()
        near, far = fresh_pair()
        peer = fork(lambda: (near.close(), answer(far), ask_and_stop(far)))
        far.close()

        def child():
            os.read(go, 1)
            same(take(near, 7), b"request")
            near.sendall(b"child")

        def parent():
            move(near)
            fork(child)
            near.sendall(b"from the parent, ")
            # The request lies unread for so long that the library asks the peer to go back.
            time.sleep(2)
            die()

        pid = fork(parent)
        near.close()
        reap(pid, -signal.SIGKILL)
        os.kill(peer, signal.SIGCONT)
        os.write(let_go, b"!")
        reap(peer)

    def end_after_two_kills(self, reply, waits_first):
        """What a child reads, if its parent is killed with `reply` unread and then the stopped peer."""
        (go, let_go), (said, say) = os.pipe(), os.pipe()
        near, far = fresh_pair()

        def reply_and_stop():
            near.close()
            answer(far)
            far.sendall(reply)
            os.kill(os.getpid(), signal.SIGSTOP)

        def child():
            os.read(go, 1)
            if waits_first:
                events(near, select.POLLIN, 0)
                os.write(say, b"!")
            try:
                os.write(say, b"end:" + rest(near))
            except ConnectionResetError:
                os.write(say, b"reset")

        peer = fork(reply_and_stop)
        far.close()
        parent = fork(lambda: (move(near), fork(child), time.sleep(0.1), die()))
        near.close()
        os.waitpid(peer, os.WUNTRACED)
        reap(parent, -signal.SIGKILL)
        if waits_first:
            os.write(let_go, b"!")
            os.read(said, 1)
        os.kill(peer, signal.SIGKILL)
        reap(peer, -signal.SIGKILL)
        os.write(let_go, b"!")
        return os.read(said, 99)

    def test_bytes_that_die_with_both_ends_are_no_clean_end(self):
        for waits_first in False, True:
            self.assertIn(self.end_after_two_kills(b"reply", waits_first), (b"reset", b"end:reply"))
            self.assertEqual(self.end_after_two_kills(b"", waits_first), b"end:")

    def test_a_killed_childs_bytes_come_before_its_parents(self):
        near, far = fresh_pair()
        child = fork(lambda: (answer(far), far.sendall(b"child,"), die()))
        move(near)
        reap(child, -signal.SIGKILL)
        time.sleep(0.05)
        far.sendall(b"parent")
        same(take(near, 12), b"child,parent")

    def test_it_moves_while_another_holder_stands_by(self):
        near, far = fresh_pair()
        child = fork(lambda: (answer(far), events(far, select.POLLIN), same(far.recv(1), b"a")))
        move(near)
        near.sendall(b"ab")
        reap(child)
        same(far.recv(9), b"b")

    def test_a_child_waits_on_an_inherited_epoll_set(self):
        near, far = moved_pair()
        with select.epoll() as epoll:
            epoll.register(far, select.EPOLLIN)
            self.assertEqual(epoll.poll(0), [])
            near.sendall(b"x")
            reap(fork(lambda: self.assertEqual(epoll.poll(20), [(far.fileno(), select.EPOLLIN)])))

    def test_a_forking_server_moves_each_connection_in_its_child(self):
        with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
            for _ in range(3):
                client = stack.enter_context(socket.create_connection(listener.getsockname()))
                with listener.accept()[0] as sock:
                    child = fork(lambda sock=sock: answer(sock))
                move(client)
                same(rest(client), b"")
                reap(child)
