"""Holds the library's thread in another process still, while that process's program runs on."""

import contextlib
import os
import platform
import unittest
from pathlib import Path

from support import libc

PTRACE_SYSCALL, PTRACE_SEIZE, PTRACE_INTERRUPT, PTRACE_DETACH = 24, 0x4206, 0x4207, 17
ANY_THREAD = 0x40000000
FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())


class TracedAgent:
    """The library's thread in another process. It runs only when told to."""

    def __init__(self, pid):
        names = Path(f"/proc/{pid}/task").glob("*/comm")
        (self.id,) = (int(it.parent.name) for it in names if it.read_text() == "sdp-upgrade\n")
        if libc.ptrace(PTRACE_SEIZE, self.id, None, None) != 0:
            raise unittest.SkipTest("needs ptrace")
        self.request(PTRACE_INTERRUPT)
        # Then it holds no lock.
        while not self.is_at_sleep():
            self.request(PTRACE_SYSCALL)

    def request(self, request):
        """False once the thread has ended."""
        assert libc.ptrace(request, self.id, None, None) == 0
        return os.WIFSTOPPED(os.waitpid(self.id, ANY_THREAD)[1])

    def detach(self):
        if libc.ptrace(PTRACE_DETACH, self.id, None, None) != 0:
            # Its process has ended, and cannot be reaped before the tracer has reaped this thread.
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.id, ANY_THREAD)

    def is_at_sleep(self):
        number, _, operation, *_ = Path(f"/proc/{self.id}/syscall").read_text().split()
        return number == FUTEX and int(operation, 16) == 0
