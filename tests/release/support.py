"""Runs the programs that `build` has made."""

import os
import re
import signal
import subprocess
import tempfile
import time
import unittest
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

WORK = Path(__file__).resolve().parents[2] / "target/compatibility"
RELEASE = WORK / "release"
# Only a program that hangs waits this long.
TIMEOUT = 120

Word = str | int | Path
Variables = Mapping[str, str]


def program(build: str, name: str = "sdp") -> Path:
    return WORK / "bin" / build / name


class Process:
    """A program whose input and output are files, so that it never waits for the test."""

    def __init__(self, folder: Path, words: tuple[Word, ...], data: bytes, more: Variables) -> None:
        self.words = list(map(str, words))
        self.files = Path(tempfile.mkdtemp(dir=folder))
        (self.files / "in").write_bytes(data)
        environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
        environment |= {"XDG_CACHE_HOME": str(WORK / "cache"), "LIBSDP_CONFIG_FILE": os.devnull}
        with (
            open(self.files / "in", "rb") as source,
            open(self.files / "out", "wb") as out,
            open(self.files / "errors", "wb") as errors,
        ):
            self.child = subprocess.Popen(
                self.words,
                stdin=source,
                stdout=out,
                stderr=errors,
                cwd=folder,
                env={**environment, **more},
                process_group=0,
            )

    @property
    def output(self) -> bytes:
        return (self.files / "out").read_bytes()

    @property
    def errors(self) -> str:
        return (self.files / "errors").read_text(errors="replace")

    def failure(self, what: str) -> AssertionError:
        return AssertionError(f"{' '.join(self.words)} {what}:\n{self.errors[-2000:]}")

    def port(self) -> int:
        """Waits until the program says where it listens."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            has_ended = self.child.poll() is not None
            said = self.errors + self.output[:200].decode(errors="replace")
            if found := re.search(r"^listening on \S+:(\d+)\n", said, re.MULTILINE):
                return int(found[1])
            if has_ended or time.monotonic() > deadline:
                raise self.failure("did not listen")
            time.sleep(0.01)

    def status(self) -> int:
        try:
            return self.child.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            raise self.failure(f"did not end in {TIMEOUT} s") from None

    def succeed(self) -> "Process":
        if status := self.status():
            raise self.failure(f"exited with {status}")
        return self

    def stop(self) -> None:
        if self.child.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def start(self, *words: Word, data: bytes = b"", variables: Variables = {}) -> Process:
        process = Process(self.folder, words, data, variables)
        self.addCleanup(process.stop)
        return process

    def output(self, *words: Word, data: bytes = b"") -> bytes:
        return self.start(*words, data=data).succeed().output

    @contextmanager
    def running(self, *words: Word, variables: Variables = {}) -> Iterator[int]:
        """The port of a server, which is stopped afterwards."""
        server = self.start(*words, variables=variables)
        try:
            yield server.port()
        finally:
            server.stop()

    def assert_bytes(self, received: bytes, sent: bytes) -> None:
        if received != sent:
            self.fail(f"{len(sent)} bytes were sent, and {len(received)} other bytes arrived")
