"""One thread installs a seccomp filter while another goes on with its epoll calls."""

import ctypes
import select
import struct
import time
import unittest

from support import Background, fork, fresh_pair, libc, reap

PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2
RETURN, ALLOW = 0x06, 0x7FFF0000


def install_filter():
    statement = ctypes.create_string_buffer(struct.pack("HBBI", RETURN, 0, 0, ALLOW))
    program = struct.pack("HP", 1, ctypes.addressof(statement))
    assert libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert libc.prctl(PR_SET_SECCOMP, ctypes.c_ulong(MODE_FILTER), program) == 0


class FilterRace(unittest.TestCase):
    def race(self, turn):
        """Repeats turn(sock), on a socket with input, until the filter is installed."""

        def body():
            # The library takes a while to forget these, and they come first.
            idle = [select.epoll() for _ in range(800)]
            near, far = fresh_pair()
            far.send(b"!")

            def repeat():
                while idle:
                    turn(near)

            repeating = Background(repeat)
            time.sleep(0.005)
            install_filter()
            time.sleep(0.005)
            idle.clear()
            repeating.result()

        for _ in range(20):
            reap(fork(body))

    def expect_one_shot(self, poller, sock):
        poller.modify(sock, select.EPOLLIN | select.EPOLLONESHOT)
        self.assertEqual(poller.poll(10), [(sock.fileno(), select.EPOLLIN)])

    def test_a_new_set_is_not_taken_for_the_closed_one_with_its_number(self):
        def turn(sock):
            with select.epoll() as poller:
                poller.register(sock, 0)
                self.expect_one_shot(poller, sock)

        self.race(turn)

    def test_a_one_shot_entry_that_is_armed_again_stays_in_its_set(self):
        pollers = []

        def turn(sock):
            if not pollers:
                pollers.append(select.epoll())
                pollers[0].register(sock, 0)
            self.expect_one_shot(pollers[0], sock)

        self.race(turn)
