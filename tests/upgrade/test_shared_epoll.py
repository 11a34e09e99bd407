"""A forked child shares its parent's epoll sets, and must leave nothing of the library's in them."""

import os
import select
import socket
import unittest

from support import events, fork, fresh_pair, reap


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
