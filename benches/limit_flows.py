#!/usr/bin/env python3
"""Runs a command in a network namespace whose loopback limits each TCP flow, as clouds do.

It needs root and iproute2.
"""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from itertools import product

from links import Host, flow_limits

# The loopback carries so many flows at their limit.
FULL_FLOWS = 16
# Other libraries choose both ports freely, so bits 1 to 4 of each tell flows apart. A few may share a limit.
PORT_MASK = 0x1E


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabits", type=float, help="a second, for each flow")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.megabits >= 1 or not options.command:
        parser.error("give a rate of at least 1, and a command")
    classes = [
        [f"match ip sport {source} {PORT_MASK:#x} match ip dport {destination} {PORT_MASK:#x}"]
        for source, destination in product(range(0, PORT_MASK + 1, 2), repeat=2)
    ]
    with ExitStack() as stack:
        host = Host(stack)
        host.configure("tc", *flow_limits("lo", FULL_FLOWS * options.megabits, options.megabits, classes))
        return subprocess.run([*host.enter, *options.command], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
