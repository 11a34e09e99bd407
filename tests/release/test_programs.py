"""The release's programs and examples run on this tree's libraries."""

import json
import os
from pathlib import Path

from support import RELEASE, Case, program

SDP = program("mixed")


def mixed(name: str) -> Path:
    return program("mixed", name)


class Examples(Case):
    def test_the_echo_servers(self) -> None:
        data = os.urandom(3_000_000)
        for name, address in [("echo", "0"), ("mio_echo", "127.0.0.1:0")]:
            with self.subTest(name), self.running(mixed(name), address) as port:
                self.assert_bytes(self.output(SDP, "cat", "127.0.0.1", port, data=data), data)

    def test_hyper_server(self) -> None:
        body = os.urandom(300_000)
        request = b"POST / HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        with self.running(mixed("hyper_server"), "127.0.0.1:0") as port:
            answer = self.output(SDP, "cat", "127.0.0.1", port, data=request)
        head, _, echoed = answer.partition(b"\r\n\r\n")
        self.assertIn(b" 200 OK", head)
        self.assert_bytes(echoed, body)

    def test_experimental_message(self) -> None:
        said = self.output(mixed("experimental_message"))
        self.assertEqual(said, b"MID 0x41: I have read 12 bytes\n")

    def test_credit_rules(self) -> None:
        tables = self.output(mixed("credit_rules"), ".").decode()
        # Two tables, each with six numbers of buffers for each rule.
        self.assertRegex(tables, r"(?s)(\n *eager +\d+ .*?){12}")
        for plot in ("stream.svg", "idle.svg"):
            self.assertIn("</svg>", (self.folder / plot).read_text())


class Programs(Case):
    def test_the_load_generators(self) -> None:
        for name, flags, key, count in [
            ("sdp_rr", "-r 300", "transactions", 200),
            ("sdp_rr", "--connections 4", "transactions", 200),
            ("sdp_rr", "--crr", "transactions", 20),
            ("sdp_stream", "-m 300", "bytes", 3_000_000),
            ("sdp_stream", "--depth 2", "bytes", 3_000_000),
        ]:
            with self.subTest(f"{name} {flags}"):
                words = ["--json", "--verify", "-l", str(-count), *flags.split()]
                result = json.loads(self.output(mixed(name), *words))
                self.assertEqual((result["transport"], result[key]), ("shm", count))

    def test_run(self) -> None:
        data = os.urandom(300_000)
        with self.running(mixed("echo"), 0) as port:
            client = [str(SDP), "cat", "--transport", "tcp", "127.0.0.1", str(port)]
            echoed = self.output(SDP, "run", "--use", "sdp", "--", *client, data=data)
        self.assert_bytes(echoed, data)

    def test_stat_and_info(self) -> None:
        server = self.start(SDP, "serve", "--bind", "127.0.0.1", "-p", 0)
        address = f"127.0.0.1:{server.port()}"
        self.assertIn(address, self.output(SDP, "stat", "--pid", server.child.pid).decode())
        self.assertIn(b"shm: usable", self.output(SDP, "info"))

    def test_the_laboratory(self) -> None:
        self.output(SDP, "sim", "--size", "100K", "--count", 3, "--capture", "sim.pcapng")
        self.assertIn(b"violations=0 notes=0", self.output(SDP, "dump", "--check", "sim.pcapng"))
        script = RELEASE / "stack/lab/scripts/echo.sdp"
        with self.running(mixed("echo"), 0) as port:
            self.output(SDP, "script", script, "--connect", f"127.0.0.1:{port}")
            said = self.output(SDP, *f"fuzz 127.0.0.1 {port} --seed 1 --count 3 --time 600".split())
        self.assertIn(b"3 conversations", said)
