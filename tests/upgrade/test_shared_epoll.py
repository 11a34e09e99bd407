"""A forked child shares its parent's epoll sets, and the library of neither may spoil them for the other."""

import os
import select
import socket
import unittest

from support import TIMEOUT, answer, events, fork, fresh_pair, move, reap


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

    def move_beside_a_child(self, poller, in_child):
        """Moves a member of the set after a fork, and then has the child run in_child(socket)."""
        with socket.create_server(("127.0.0.1", 0)) as listener:

            def answer_and_echo():
                sock = listener.accept()[0]
                answer(sock)
                sock.sendall(sock.recv(1))
                sock.recv(1)

            peer = fork(answer_and_echo)
            sock = socket.create_connection(listener.getsockname())
        poller.register(sock, select.EPOLLIN)
        go, let_go = os.pipe()
        child = fork(lambda: os.read(go, 1) and in_child(sock))
        move(sock)
        self.assertEqual(poller.poll(0), [])
        os.write(let_go, b"!")
        reap(child)
        self.addCleanup(reap, peer)
        self.addCleanup(sock.close)
        return sock

    def test_both_get_the_events_of_a_member_that_the_parent_has_moved(self):
        def write_and_wait(sock):
            sock.sendall(b"!")
            self.assertEqual(poller.poll(TIMEOUT), [(sock.fileno(), select.EPOLLIN)])

        with select.epoll() as poller:
            sock = self.move_beside_a_child(poller, write_and_wait)
            poller.modify(sock, select.EPOLLIN | select.EPOLLOUT)
            self.assertEqual(poller.poll(0), [(sock.fileno(), select.EPOLLIN | select.EPOLLOUT)])
            sock.recv(1)
