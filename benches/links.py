#!/usr/bin/env python3
"""Times an all-reduce between two network namespaces that are joined by limited links. It needs root and iproute2.

Each rank of two sends the whole buffer, so the buffer's length over the time is the rate in each direction.
"""

import argparse
import fcntl
import json
import os
import queue
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

MTU = 9000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
# Flows are told apart by five bits of the port that was not chosen.
FLOW_CLASSES = 32


@dataclass
class Scenario:
    links: list[float]
    """Each link's rate, as a multiple of --megabits."""
    flow_limit: float | None = None
    delay: float = 0
    """In seconds, one way."""


SCENARIOS = {
    "one": Scenario([1]),
    "flows": Scenario([4], flow_limit=0.5),
    "two": Scenario([1, 1]),
    "fast+slow": Scenario([1, 0.25]),
    "slow+fast": Scenario([0.25, 1]),
    "delay": Scenario([1], delay=0.02),
}


class Host:
    """A network namespace, which lasts until the stack is closed."""

    def __init__(self, stack: ExitStack) -> None:
        holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && read -r _"]
        process = stack.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not process.stdout or not process.stdout.readline():
            raise SystemExit("cannot make a network namespace: this needs root")
        self.pid = process.pid
        self.enter = ["nsenter", "--net", "--target", str(self.pid)]

    def configure(self, tool: str, *lines: str) -> None:
        subprocess.run([*self.enter, tool, "-batch", "-"], input="\n".join(lines), text=True, check=True)


def delay_packets(source: int, destination: int, delay: float) -> None:
    """Not every kernel has netem."""
    packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def take() -> None:
        # The read fails when the namespace ends.
        with suppress(OSError):
            while packet := os.read(source, MTU):
                packets.put((time.monotonic() + delay, packet))

    def give() -> None:
        while True:
            due, packet = packets.get()
            if (left := due - time.monotonic()) > 0:
                time.sleep(left)
            # An interface that is down refuses packets.
            with suppress(OSError):
                os.write(destination, packet)

    for work in (take, give):
        threading.Thread(target=work, daemon=True).start()


def join_with_delay(hosts: list[Host], name: str, delay: float) -> None:
    ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in hosts]
    for end, host in zip(ends, hosts, strict=True):
        fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", f"ox{host.pid}".encode(), IFF_TUN | IFF_NO_PI))
        subprocess.run(
            ["ip", "link", "set", f"ox{host.pid}", "netns", str(host.pid), "name", name], check=True
        )
        host.configure("ip", f"link set {name} txqueuelen 10000")
    delay_packets(ends[0], ends[1], delay)
    delay_packets(ends[1], ends[0], delay)


def limits(name: str, megabits: float, flow_megabits: float | None) -> Iterator[str]:
    if flow_megabits is None:
        yield f"qdisc add dev {name} root tbf rate {megabits}mbit burst 256k latency 100ms"
        return
    mask = 0x8000 + 2 * (FLOW_CLASSES - 1)
    classes = [
        [f"match ip {port} {0x8000 + 2 * flow} {mask:#x}" for port in ("sport", "dport")]
        for flow in range(FLOW_CLASSES)
    ]
    yield from flow_limits(name, megabits, flow_megabits, classes)


def flow_limits(name: str, megabits: float, flow_megabits: float, classes: list[list[str]]) -> Iterator[str]:
    """A class of flows is a list of filters, of which a packet must pass one."""
    bursts = "burst 256k cburst 256k quantum 65536"
    yield f"qdisc add dev {name} root handle 1: htb"
    yield f"class add dev {name} parent 1: classid 1:ffff htb rate {megabits}mbit {bursts}"
    for number, matches in enumerate(classes, 1):
        rates = f"rate {megabits / len(classes)}mbit ceil {flow_megabits}mbit"
        yield f"class add dev {name} parent 1:ffff classid 1:{number} htb {rates} {bursts}"
        for match in matches:
            yield f"filter add dev {name} parent 1: protocol ip prio 1 u32 {match} flowid 1:{number}"


@contextmanager
def two_hosts(scenario: Scenario, megabits: float) -> Iterator[list[Host]]:
    with ExitStack() as stack:
        hosts = [Host(stack), Host(stack)]
        for link, share in enumerate(scenario.links):
            name = f"eth{link}"
            if scenario.delay:
                join_with_delay(hosts, name, scenario.delay)
            else:
                hosts[0].configure("ip", f"link add {name} type veth peer name {name} netns {hosts[1].pid}")
            for number, host in enumerate(hosts, 1):
                host.configure(
                    "ip", f"address add 10.0.{link}.{number}/24 dev {name}", f"link set {name} mtu {MTU} up"
                )
                flow_limit = scenario.flow_limit and scenario.flow_limit * megabits
                host.configure("tc", *limits(name, share * megabits, flow_limit))
        # The kernel may take a second to see a carrier.
        time.sleep(1.1)
        yield hosts


def measure(scenario: Scenario, options: argparse.Namespace) -> float:
    """The median call's megabits a second."""
    bench = [options.oxccl, "bench", "--sizes", options.size, "--iters", "5", "--warmup-iters", "3"]
    bench += ["--per-call", "--out-of-place", "--no-limits", "--no-pin", "--json", "-"]
    job = {
        "OXCCL_ADDR": "10.0.0.1:20000",
        "OXCCL_PORTS": "20001-20009",
        "OXCCL_SIZE": "2",
        "OXCCL_TIMEOUT": "60s",
    }
    job |= {"OXCCL_SECRET": os.urandom(16).hex()}
    with two_hosts(scenario, options.megabits) as hosts:
        ranks = [
            subprocess.Popen(
                host.enter + bench,
                env=os.environ | job | {"OXCCL_RANK": str(rank)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank, host in enumerate(hosts)
        ]
        outputs = [rank.communicate() for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise SystemExit("".join(errors for _, errors in outputs))
    sys.stderr.writelines(errors for _, errors in outputs if "warn" in errors)
    result = json.loads(outputs[0][0])["results"][0]
    return float(8 * result["bytes"] / result["out_of_place"]["time_us"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("oxccl", help="the command")
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--megabits", type=float, default=1000, help="a second, on a link of rate 1")
    parser.add_argument("--size", default="64M")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario {unknown.pop()}")
    for name in options.scenarios or SCENARIOS:
        rate, links = measure(SCENARIOS[name], options), sum(SCENARIOS[name].links) * options.megabits
        print(f"{name:10} {rate:6.0f} Mbit/s, {rate / links:4.0%} of {links:.0f}", flush=True)


if __name__ == "__main__":
    main()
