"""Forked processes and new programs share epoll sets, and no library may spoil them for another."""

import os
import resource
import select
import socket
import subprocess
import sys
import time
import unittest

from support import (
    MIB,
    TIMEOUT,
    answer,
    events,
    eventually,
    fork,
    fresh_pair,
    libc,
    move,
    moved_pair,
    reap,
    with_peer,
)

ONE_INPUT = select.EPOLLIN | select.EPOLLONESHOT


class SharedEpoll(unittest.TestCase):
    def test_a_child_that_pins_a_member_gives_its_parent_no_event(self):
        (near, far), (from_child, to_parent) = fresh_pair(), socket.socketpair()
        with near, far, from_child, to_parent, select.epoll() as poller:
            poller.register(near, select.EPOLLIN)
            self.assertEqual(events(poller, select.POLLIN, 0), 0)

            def pin_and_stay():
                near.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2)
                to_parent.send(b".")
                os.read(to_parent.fileno(), 1)

            child = fork(pin_and_stay)
            from_child.recv(1)
            taken, left = poller.poll(0), events(poller, select.POLLIN, 0)
            from_child.send(b".")
            reap(child)
            self.assertEqual((taken, left), ([], 0))

    def test_a_parent_adds_an_exclusive_entry_that_its_child_has_deleted(self):
        flags = select.EPOLLIN | select.EPOLLEXCLUSIVE
        with socket.create_server(("127.0.0.1", 0)) as listener, select.epoll() as poller:
            poller.register(listener, flags)
            reap(fork(lambda: poller.unregister(listener)))
            poller.register(listener, flags)
            with socket.create_connection(listener.getsockname()):
                self.assertEqual(poller.poll(TIMEOUT), [(listener.fileno(), select.EPOLLIN)])

    def test_one_of_two_waiting_processes_gets_a_one_shot_event(self):
        for turn in range(20):
            sock, peer = with_peer(lambda sock: sock.sendall(b"!") or sock.recv(1))
            with sock, select.epoll() as poller:
                poller.register(sock, ONE_INPUT)
                events(sock, select.POLLIN)
                child = os.fork() or os._exit(len(poller.poll(0.02)))
                time.sleep(turn % 7 * 0.0002)
                own = len(poller.poll(0.02))
                childs = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                late = len(poller.poll(0 if own + childs else TIMEOUT))
                self.assertEqual(own + childs + late, 1)
                sock.recv(1)
            reap(peer)


# Arguments: an epoll set, and a socket in it on which the parent says when to begin and to end.
WAITS_BESIDE_PARENT = f"""
import os, resource, select, time
def sleeps():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
poller, channel = select.epoll.fromfd(int(arguments[0])), int(arguments[1])
os.read(channel, 1)
assert poller.poll(0.05) == []
before = sleeps()
assert poller.poll(0.5) == []
assert sleeps() > before, "the wait has spun"
os.write(channel, b".")
began = time.monotonic()
assert poller.poll({2 * TIMEOUT}) == [(channel, select.EPOLLIN)]
assert time.monotonic() - began < {TIMEOUT}, "only the timeout has ended the wait"
"""


class UntakenEvent(unittest.TestCase):
    """The parent's library has an event in the shared set, and the parent does not wait there."""

    def check(self, start):
        to_child, to_parent = socket.socketpair()
        with to_child, select.epoll() as poller:
            with to_parent:
                poller.register(to_parent, select.EPOLLIN)
                await_child = start(poller.fileno(), to_parent.fileno())
            near, far = map(self.enterContext, moved_pair())
            poller.register(near, select.EPOLLIN)
            # A set that has been polled is notified of each event from then on.
            events(poller, select.POLLIN, 0)
            far.send(b"!")
            self.assertEqual(events(poller, select.POLLIN), select.POLLIN)
            near.recv(1)
            to_child.send(b".")
            self.assertEqual(to_child.recv(1), b".")
            time.sleep(0.05)
            to_child.send(b".")
            await_child()

    def test_a_child_sleeps_and_gets_only_its_own_events(self):
        def start(*fds):
            child = fork(lambda: exec(WAITS_BESIDE_PARENT, {"arguments": fds}))
            return lambda: reap(child)

        self.check(start)

    def test_a_new_program_sleeps_and_gets_only_its_own_events(self):
        def start(*fds):
            code = f"arguments = {fds}{WAITS_BESIDE_PARENT}"
            child = subprocess.Popen([sys.executable, "-c", code], pass_fds=fds)
            return lambda: self.assertEqual(child.wait(), 0)

        self.check(start)


class MovedMember(unittest.TestCase):
    def setUp(self):
        """The peer answers a move, and sends a byte when it is told to."""
        told, self.tell_peer = os.pipe()
        with socket.create_server(("127.0.0.1", 0)) as listener:

            def serve():
                sock = listener.accept()[0]
                answer(sock)
                sock.sendall(os.read(told, 1))
                sock.recv(1)

            self.addCleanup(reap, fork(serve))
            self.sock = self.enterContext(socket.create_connection(listener.getsockname()))
        self.addCleanup(lambda: self.sock.fileno() < 0 or self.sock.sendall(b"."))
        self.poller = self.enterContext(select.epoll())

    def fork_for_later(self, body):
        """Gives a function that has the child run its body, and waits for that."""
        go, let_go = os.pipe()
        child = fork(lambda: os.read(go, 1) and body())
        return lambda: os.write(let_go, b"!") and reap(child)

    def expect_input(self):
        os.write(self.tell_peer, b"!")
        self.assertEqual(self.poller.poll(TIMEOUT), [(self.sock.fileno(), select.EPOLLIN)])

    def code_that_expects_input(self, poller):
        expected = [(self.sock.fileno(), select.EPOLLIN)]
        return f"import select; assert select.epoll.fromfd({poller}).poll({TIMEOUT}) == {expected}"

    def test_both_processes_get_its_events(self):
        self.poller.register(self.sock, select.EPOLLIN)
        run_child = self.fork_for_later(self.expect_input)
        move(self.sock)
        self.assertEqual(self.poller.poll(0), [])
        run_child()
        both = select.EPOLLIN | select.EPOLLOUT
        self.poller.modify(self.sock, both)
        self.assertEqual(self.poller.poll(0), [(self.sock.fileno(), both)])
        self.sock.recv(1)

    def test_a_parent_that_no_longer_waits_leaves_the_set_quiet(self):
        def expect_quiet():
            self.assertEqual(self.poller.poll(0), [])
            eventually(lambda: not events(self.poller, select.POLLIN, 0))
            self.expect_input()

        self.poller.register(self.sock, select.EPOLLIN)
        move(self.sock)
        # From here on, the parent's library notifies the set of each change of route.
        events(self.poller, select.POLLIN, 0)
        reap(fork(expect_quiet))
        self.sock.recv(1)

    def test_a_child_gets_the_events_of_what_its_parent_adds(self):
        run_child = self.fork_for_later(self.expect_input)
        move(self.sock)
        self.poller.register(self.sock, select.EPOLLIN)
        run_child()
        self.sock.recv(1)

    def test_a_parent_gets_the_events_of_what_its_child_adds(self):
        from_child, to_parent = socket.socketpair()

        def move_and_add():
            move(self.sock)
            self.poller.register(self.sock, select.EPOLLOUT)
            to_parent.send(b"!"), to_parent.recv(1)

        child = fork(move_and_add)
        from_child.recv(1)
        self.assertEqual(self.poller.poll(TIMEOUT), [(self.sock.fileno(), select.EPOLLOUT)])
        from_child.send(b"!")
        reap(child)
        os.write(self.tell_peer, b"!")
        self.sock.recv(1)

    def test_a_parent_gets_the_events_of_what_a_child_has_added_before_its_end(self):
        reap(fork(lambda: self.poller.register(self.sock, select.EPOLLIN)))
        for _ in range(1000):
            self.sock.sendall(b"?"), self.sock.recv(1)
        self.sock.sendall(b".")
        self.expect_input()
        self.sock.recv(1)

    def test_a_parent_moves_it_with_the_request_that_a_child_has_left(self):
        self.poller.register(self.sock, select.EPOLLPRI)
        reap(fork(lambda: self.poller.modify(self.sock, select.EPOLLIN)))
        move(self.sock)
        self.expect_input()
        self.sock.recv(1)

    def test_a_new_program_gets_its_events(self):
        self.poller.register(self.sock, select.EPOLLIN)
        move(self.sock)
        self.assertEqual(self.poller.poll(0), [])
        os.write(self.tell_peer, b"!")
        code = self.code_that_expects_input(self.poller.fileno())
        shared = self.poller.fileno(), self.sock.fileno()
        subprocess.run([sys.executable, "-c", code], pass_fds=shared, check=True)
        self.sock.recv(1)

    def test_a_spawned_program_gets_its_one_shot_event(self):
        self.poller.register(self.sock, ONE_INPUT)
        move(self.sock)
        os.write(self.tell_peer, b"!")
        command = [sys.executable, "-c", self.code_that_expects_input(50)]
        copies = [(self.poller.fileno(), 50), (self.sock.fileno(), 51)]
        actions = [(os.POSIX_SPAWN_DUP2, *copy) for copy in copies]
        reap(os.posix_spawn(sys.executable, command, os.environ, file_actions=actions))
        self.assertEqual(self.poller.poll(0), [])
        self.sock.recv(1)

    def test_a_child_gets_its_events_after_the_parent_has_closed_it(self):
        self.poller.register(self.sock, select.EPOLLIN)
        with select.epoll() as other:
            other.register(self.sock), other.unregister(self.sock)

        def wait_and_finish():
            self.expect_input()
            self.sock.recv(1)

        run_child = self.fork_for_later(wait_and_finish)
        move(self.sock)
        self.assertEqual(self.poller.poll(0), [])
        self.sock.close()
        run_child()

    def test_it_moves_in_a_daemon_that_has_inherited_the_set(self):
        has_moved, tell = socket.socketpair()

        def become_daemon():
            tell.recv(1)
            parent = os.getpid()
            libc.daemon(1, 1)
            # While the parent holds the socket too, a new entry would keep it on TCP.
            eventually(lambda: os.getppid() != parent)
            self.poller.register(self.sock, select.EPOLLIN)
            move(self.sock)
            self.expect_input()
            self.sock.recv(1)
            tell.send(b"!")

        child = fork(become_daemon)
        self.sock.close(), tell.close()
        has_moved.send(b"!")
        reap(child)
        self.assertEqual(has_moved.recv(1), b"!")

    def test_a_fork_that_gets_no_memory_has_it_back_on_tcp(self):
        def fork_without_memory():
            pairs = [moved_pair() for _ in range(3)]
            for near, _ in pairs:
                self.poller.register(near, select.EPOLLIN)
            self.poller.poll(0)
            resource.setrlimit(resource.RLIMIT_AS, (MIB, resource.RLIM_INFINITY))
            child = os.fork() or os._exit(0)
            resource.setrlimit(resource.RLIMIT_AS, 2 * (resource.RLIM_INFINITY,))
            reap(child)
            for near, far in pairs:
                near.sendall(b"!")
                self.assertEqual(far.recv(1), b"!")

        move(self.sock)
        reap(fork(fork_without_memory))
        os.write(self.tell_peer, b"!")
        self.sock.recv(1)

    def test_a_child_adds_what_its_parent_has_deleted(self):
        self.poller.register(self.sock, select.EPOLLIN)

        def add_and_wait():
            self.poller.register(self.sock, select.EPOLLIN)
            self.assertRaises(FileExistsError, self.poller.register, self.sock, select.EPOLLIN)
            self.expect_input()

        move(self.sock)
        self.assertEqual(self.poller.poll(0), [])
        run_child = self.fork_for_later(add_and_wait)
        self.poller.unregister(self.sock)
        run_child()
        self.sock.recv(1)

    def test_a_child_gets_a_one_shot_event_that_its_parent_has_asked_for(self):
        run_child = self.fork_for_later(self.expect_input)
        move(self.sock)
        self.poller.register(self.sock, ONE_INPUT)
        run_child()
        self.assertEqual(self.poller.poll(0), [])
        self.sock.recv(1)

    def test_only_the_first_process_to_wait_gets_a_one_shot_event(self):
        self.poller.register(self.sock, ONE_INPUT)
        move(self.sock)
        run_child = self.fork_for_later(lambda: self.assertEqual(self.poller.poll(0.1), []))
        self.expect_input()
        run_child()
        self.sock.recv(1)

    def test_a_child_arms_a_spent_one_shot_entry_for_its_parent(self):
        self.poller.register(self.sock, ONE_INPUT)
        move(self.sock)
        self.expect_input()
        run_children = [
            self.fork_for_later(lambda: self.poller.modify(self.sock, ONE_INPUT)) for _ in range(2)
        ]
        self.assertEqual(self.poller.poll(0), [])
        run_children[0]()
        self.assertEqual(self.poller.poll(TIMEOUT), [(self.sock.fileno(), select.EPOLLIN)])
        run_children[1]()
        self.poller.unregister(self.sock)
        self.assertEqual(self.poller.poll(0), [])
        self.sock.recv(1)

    def test_a_child_gets_the_one_shot_event_of_a_listener(self):
        listener = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        expected = [(listener.fileno(), select.EPOLLIN)]
        run_child = self.fork_for_later(
            lambda: self.assertEqual(self.poller.poll(TIMEOUT), expected)
        )
        self.poller.register(listener, ONE_INPUT)
        with socket.create_connection(listener.getsockname()):
            run_child()
            self.assertEqual(self.poller.poll(0), [])
        move(self.sock)
        os.write(self.tell_peer, b"!")
        self.sock.recv(1)

    def expect_no_event(self):
        os.write(self.tell_peer, b"!")
        self.assertEqual(events(self.sock, select.POLLIN), select.POLLIN)
        self.assertEqual(self.poller.poll(0), [])
        self.sock.recv(1)

    def test_a_child_that_waits_does_not_add_what_its_parent_has_deleted(self):
        self.poller.register(self.sock, select.EPOLLIN)
        run_child = self.fork_for_later(lambda: self.poller.poll(0))
        move(self.sock)
        self.poller.unregister(self.sock)
        run_child()
        self.expect_no_event()

    def test_a_child_that_waits_does_not_add_a_moved_socket_that_its_parent_has_deleted(self):
        self.poller.register(self.sock, select.EPOLLIN)
        move(self.sock)
        self.assertEqual(self.poller.poll(0), [])
        run_child = self.fork_for_later(lambda: self.poller.poll(0))
        self.poller.unregister(self.sock)
        run_child()
        self.expect_no_event()

    def test_a_child_that_execs_does_not_add_what_its_parent_has_deleted(self):
        def run_other_program():
            self.sock.set_inheritable(True)
            os.execvp("true", ["true"])

        self.poller.register(self.sock, select.EPOLLIN)
        move(self.sock)
        self.assertEqual(self.poller.poll(0), [])
        run_child = self.fork_for_later(run_other_program)
        self.poller.unregister(self.sock)
        run_child()
        self.expect_no_event()
