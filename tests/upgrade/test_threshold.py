"""A process whose moves do not pay waits longer before the next."""

import os
import time
import unittest

from support import PRELOADED, fork, fresh_pair, move_both, reap, same, tcp_counts


def talk(near, far, exchanges):
    """Each exchange is two calls at each end. True if TCP carried all of them."""
    before = tcp_counts(near)[0]
    for _ in range(exchanges):
        for source, sink in (near, far), (far, near):
            source.sendall(b"?")
            same(sink.recv(1), b"?")
    return tcp_counts(near)[0] - before == exchanges


def stays_for_180_calls():
    near, far = fresh_pair()
    with near, far:
        talk(near, far, 55)
        time.sleep(0.3)
        return talk(near, far, 35)


@unittest.skipUnless(PRELOADED and "SDP_UPGRADE_AFTER" not in os.environ, "needs the default rule")
class Threshold(unittest.TestCase):
    def test_it_doubles_after_losses_and_returns_after_a_gain(self):
        def body():
            for _ in range(3):
                near, far = fresh_pair()
                with near, far:
                    talk(near, far, 52)
            assert stays_for_180_calls()
            near, far = fresh_pair()
            with near, far:
                move_both(near, far)
                assert not talk(near, far, tcp_counts(near)[0])
            assert any(not stays_for_180_calls() for _ in range(2))

        reap(fork(body))
