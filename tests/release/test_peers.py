"""The release's programs talk to this tree's on one host, in both roles."""

import json
import os
import re
import sys
from itertools import product
from pathlib import Path

from support import Case, program

ROLES = [("release", "today"), ("today", "release")]
PATHS = ["auto", "bcopy", "bzcopy", "read-zcopy", "write-zcopy"]
TALKER = Path(__file__).resolve().with_name("talker.py")


class Peers(Case):
    def test_cat(self) -> None:
        up, down = os.urandom(5_000_000), os.urandom(3_000_000)
        settings = [f"--path {path}" for path in PATHS]
        settings += ["--write-size 300 --buffer-count 3 --recv-poll off", "--profile legacy"]
        for (server, client), setting in product(ROLES, settings):
            with self.subTest(server=server, client=client, flags=setting):
                cat = ["cat", "--transport", "shm", *setting.split()]
                listener = self.start(program(server), *cat, "-L", "127.0.0.1", "-l", 0, data=down)
                received = self.output(program(client), *cat, "127.0.0.1", listener.port(), data=up)
                self.assert_bytes(received, down)
                self.assert_bytes(listener.succeed().output, up)

    def test_the_load_generators(self) -> None:
        # A write of less than 1 MiB may fall back from a forced path, as it does under load.
        loads = [
            ("sdp_rr", "-r 300,5000", "transactions", 500),
            ("sdp_rr", "-r 4096,1500", "transactions", 500),
            ("sdp_rr", "--recv-poll off", "transactions", 500),
            ("sdp_rr", "--connections 8 -b 2", "transactions", 800),
            ("sdp_rr", "--crr", "transactions", 20),
            ("sdp_stream", "-t SDP_MAERTS -m 300", "bytes", 3_000_000),
            ("sdp_stream", "--depth 2", "bytes", 5_000_000),
            *[("sdp_stream", f"-m 256K --path {path}", "bytes", 5_000_000) for path in PATHS],
        ]
        for (server, client), (name, flags, key, count) in product(ROLES, loads):
            with (
                self.subTest(server=server, client=client, load=f"{name} {flags}"),
                self.running(program(server), "serve", "--bind", "127.0.0.1", "-p", 0) as port,
            ):
                words = f"-H 127.0.0.1 -p {port} --json --verify -l -{count} {flags}".split()
                result = json.loads(self.output(program(client, name), *words))
                found = result["transport"], result["verified"], result[key]
                self.assertEqual(found, ("shm", True, count))

    def test_run(self) -> None:
        for (server, client), rule in product(ROLES, ["upgrade", "sdp", "both"]):
            with self.subTest(server=server, client=client, rule=rule):
                run = ["run", "--use", rule, "--report", "--", sys.executable, str(TALKER)]
                listener = self.start(program(server), *run)
                report = self.start(program(client), *run, listener.port()).succeed().errors
                listener.succeed()
                routes = re.findall(r" client +\S+ +(.*)", report)
                # Two versions of the library may leave a connection on TCP, but both must see it.
                if rule == "upgrade":
                    self.assertTrue(routes, report)
                    has_moved = routes[0].startswith("shm")
                    verdict = "moved to shm" if has_moved else f"stayed on {routes[0]}"
                    print(f"\n{client} calls {server}: the connection {verdict}", flush=True)
                else:
                    self.assertEqual(routes, ["shm"])
