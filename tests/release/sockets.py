"""Listens on some addresses and ports, connects to each, and prints what carried the connection."""

import socket
from itertools import product

ADDRESSES = ["127.0.0.1", "192.0.2.1", "0.0.0.0", "::1"]
PORTS = [22, 6378, 6379, 6389, 6390]


def tcp_connections() -> int:
    """Those that the kernel has established in this namespace."""
    with open("/proc/net/snmp") as file:
        names, values = (line.split() for line in file if line.startswith("Tcp:"))
    return int(values[names.index("PassiveOpens")])


def outcome(local: str, port: int) -> str:
    family = socket.AF_INET6 if ":" in local else socket.AF_INET
    before = tcp_connections()
    with (
        socket.create_server((local, port), family=family) as listener,
        socket.socket(family) as client,
    ):
        try:
            client.connect(("192.0.2.1" if local == "0.0.0.0" else local, port))
        except ConnectionRefusedError:
            return "refused"
        with listener.accept()[0] as server:
            client.sendall(b"x")
            assert server.recv(1) == b"x"
    return "tcp" if tcp_connections() > before else "sdp"


for local, port in product(ADDRESSES, PORTS):
    print(f"{local} {port}: {outcome(local, port)}")
