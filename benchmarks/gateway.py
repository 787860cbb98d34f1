"""Download rates through the gateway: from a guest, and with no VM in the way. Needs root.

    python -m benchmarks.gateway [--rounds N]

A guest's rate stands beside that from a server placed directly on its tap, and the rate without a VM beside
plain loopback. HTTP is parsed and written anew, while TLS and all else is copied, like `tcp` here. The ways
take turns, so that all meet the same load. Exits with 1 if a guest gets under 70 % of the direct rate.
"""

import argparse
import asyncio
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack, aclosing, closing
from pathlib import Path

from sandfleet.models.spec.network import Network, PackageRules
from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.network.gateway import GatewayFactory, NetworkAccess
from sandfleet_workers.network.namespace import GuestNetwork, network_obstacle
from tests.support.internet import Names
from tests.support.vms import USUAL, holding, open_machines, shell, stock

MIB = 1 << 20
IN_GUEST, ON_HOST = 128, 1024  # MiB
DIRECT_PORT = 9000
TARGET = 0.7
REQUESTS = {"tcp": "send {size}\n", "http": "GET /{size} HTTP/1.0\r\nHost: {host}\r\n\r\n"}
processes = multiprocessing.get_context("spawn")  # so that neither end shares the gateway's interpreter


def serve(listener):
    block = bytes(MIB)
    while True:
        with listener.accept()[0] as client:
            request = client.recv(4096)
            while request.startswith(b"GET") and not request.endswith(b"\r\n\r\n"):
                request += client.recv(4096)
            size = int(request.split()[1].lstrip(b"/"))
            if request.startswith(b"GET"):
                client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (size * MIB))
            for _ in range(size):
                client.sendall(block)


def fetch(sock, address, request, results):
    buffer, total, started = bytearray(MIB), 0, time.monotonic()
    sock.connect(address)
    sock.sendall(request.encode())
    while size := sock.recv_into(buffer):
        total += size
    results.send((total, time.monotonic() - started))


async def on_host(sock, address, protocol):
    reading, writing = processes.Pipe(duplex=False)
    request = REQUESTS[protocol].format(size=ON_HOST, host=address[0])
    with sock:
        (client := processes.Process(target=fetch, args=(sock, address, request, writing))).start()
    await asyncio.to_thread(client.join)
    assert client.exitcode == 0
    total, seconds = reading.recv()
    assert total >= ON_HOST * MIB
    return ON_HOST / seconds


async def in_guest(machine, host, port, protocol):
    request = REQUESTS[protocol].format(size=IN_GUEST, host=host)
    count = "dd of=/dev/null bs=1M iflag=fullblock 2>&1 | tail -n 1"
    download = f"nc {host} {port} -e sh -c 'cat request; ({count}) > said'"
    started = time.monotonic()
    said = await shell(machine, f"printf '{request}' > request; {download}; cat said")
    assert said.startswith(f"{IN_GUEST}+"), said
    return IN_GUEST / (time.monotonic() - started)


def start_server(stack, listener, address):
    with listener:
        listener.bind(address)
        listener.listen()
        (server := processes.Process(target=serve, args=[listener], daemon=True)).start()
        stack.callback(server.kill)
        return listener.getsockname()[1]


async def no_workers():
    return []


async def run(folder, rounds):
    rates = defaultdict(list)
    async with AsyncExitStack() as stack:
        machines = await open_machines(folder / "machines")
        stack.push_async_callback(machines.close)
        machine = await stack.enter_async_context(holding(machines.restore(stock("base"), USUAL)))
        empty = stack.enter_context(closing(GuestNetwork()))
        names = stack.enter_context(Names())
        names.addresses["a.test"] = "127.0.0.1"
        port = start_server(stack, socket.socket(), ("127.0.0.1", 0))
        tap = machine.network.gateway, DIRECT_PORT
        start_server(stack, machine.network.socket(socket.AF_INET, socket.SOCK_STREAM), tap)
        settings = Settings.load(
            egress_allow="127.0.0.1/32", egress_resolvers=f"127.0.0.1:{names.port}", egress_proxy="none"
        )
        gateways = await stack.enter_async_context(aclosing(GatewayFactory(settings, folder, no_workers)))
        network = Network(allow=[f"a.test:{port}", f"127.0.0.1:{port}"])
        access = NetworkAccess(network, None, PackageRules(), [], b"", lambda _: None)
        for each in (machine.network, empty):
            await stack.enter_async_context(gateways.open(each, access, None))
        print(
            f"{machines.platform}; {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; medians of {rounds}"
        )
        loopback = "127.0.0.1", port
        for _ in range(rounds):
            for protocol in REQUESTS:
                inside = empty.socket(socket.AF_INET, socket.SOCK_STREAM)
                guest = (
                    await in_guest(machine, *tap, protocol),
                    await in_guest(machine, "a.test", port, protocol),
                )
                host = (
                    await on_host(socket.socket(), loopback, protocol),
                    await on_host(inside, loopback, protocol),
                )
                rates["guest", protocol].append(guest)
                rates["no VM", protocol].append(host)
    return {
        case: list(map(statistics.median, zip(*pairs, strict=True))) for case, pairs in sorted(rates.items())
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if cause := network_obstacle():
        sys.exit(cause)
    with tempfile.TemporaryDirectory(prefix="sandfleet-gateway-") as folder:
        results = asyncio.run(run(Path(folder), rounds))
    print("client  protocol  direct MiB/s  gateway MiB/s  ratio")
    for (client, protocol), (direct, through) in results.items():
        print(f"{client:8}{protocol:8}{direct:14.0f}{through:15.0f}{through / direct:7.2f}")
    met = all(
        through >= TARGET * direct for (client, _), (direct, through) in results.items() if client == "guest"
    )
    print("met   " if met else "MISSED", f"a guest gets at least {TARGET:.0%} of the direct rate")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
