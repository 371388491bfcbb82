#!/usr/bin/env python3
"""Times a libnccl.so.2 beside NVIDIA's, with the program that bench.cu compiles to.

Each cell is `ours/NVIDIA's=ratio`: microseconds a call, and how many times as fast ours is. NVIDIA's library must
be 2.30 or later, which lets ranks share a GPU. It fails if ours does, if a cell is missing, or below `--worst`.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys

OPERATIONS = (
    "all_reduce,reduce,reduce_scatter,all_gather,broadcast,gather,scatter,all_to_all,ring_shift,send_to_all"
)
WAYS = ("stream", "graph")
# The exit status when everything has run, but a ratio is below `--worst`.
TOO_SLOW = 10

# By operation, bytes and way.
Times = dict[tuple[str, str, str], float]


def nvidias_settings(ranks: int) -> dict[str, str]:
    # Its kernels hang unless the blocks of all ranks are on the GPU at once. An H100 holds 132.
    blocks = str(128 // max(ranks, 2))
    return {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": blocks, "NCCL_MAX_P2P_NCHANNELS": blocks}


def measure(
    args: argparse.Namespace, library: str, ranks: int, settings: dict[str, str]
) -> tuple[Times, bool]:
    """Returns the times, and whether nothing failed. One operation that fails does not cost the others."""
    times: Times = {}
    operations, last_size = args.operations.split(","), args.sizes.split(",")[-1]
    environment = (
        os.environ | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"} | settings
    )
    for attempt in range(2):
        command = [args.bench, library, args.mode, str(ranks), ",".join(operations), args.sizes]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
        for fields in map(str.split, done.stdout.splitlines()):
            if len(fields) == 2 + len(WAYS) and fields[0] in operations:
                times |= {
                    (fields[0], fields[1], way): float(time)
                    for way, time in zip(WAYS, fields[2:], strict=True)
                }
        if done.returncode == 0:
            return times, attempt == 0
        failed, *operations = [name for name in operations if (name, last_size, WAYS[0]) not in times] or [
            "the end"
        ]
        outcome = "hangs" if done.returncode == -signal.SIGALRM else f"ends with status {done.returncode}"
        print(f"FAILED: {library} with {ranks} ranks {outcome} at {failed}", flush=True)
        if not operations or not times:
            break
    return times, False


def report(args: argparse.Namespace, ranks: int, ours: Times, theirs: Times) -> None:
    def cell(key: tuple[str, str, str]) -> str:
        if key not in ours:
            return "-"
        return f"{ours[key]:.1f}" + (
            f"/{theirs[key]:.1f}={theirs[key] / ours[key]:.2f}" if key in theirs else ""
        )

    sizes = args.sizes.split(",")
    print(f"{f'{ranks} {args.mode}':21}" + "".join(f"{size:>19}" for size in sizes))
    for way in WAYS:
        for name in args.operations.split(","):
            print(
                f"{way:7}{name:14}" + "".join(f"{cell((name, size, way)):>19}" for size in sizes), flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", help="the compiled bench.cu")
    parser.add_argument("mode", choices=["threads", "processes", "hosts"])
    parser.add_argument("library", help="the libnccl.so.2 to time")
    parser.add_argument("nvidia", nargs="?", help="NVIDIA's; without it, there are no ratios")
    parser.add_argument("-n", "--ranks", default="2,4,8")
    parser.add_argument("-o", "--operations", default=OPERATIONS)
    parser.add_argument("-s", "--sizes", default="1024,16384,262144,4194304,67108864", help="in bytes")
    parser.add_argument("--worst", type=float, default=0, help="fail if a ratio is below this")
    args = parser.parse_args()

    has_passed = True
    ratios: dict[tuple[int, str, str, str], float] = {}
    for ranks in map(int, args.ranks.split(",")):
        ours, is_whole = measure(args, args.library, ranks, {})
        theirs = measure(args, args.nvidia, ranks, nvidias_settings(ranks))[0] if args.nvidia and ours else {}
        has_passed &= is_whole and (not args.nvidia or ours.keys() == theirs.keys())
        report(args, ranks, ours, theirs)
        ratios |= {(ranks, *key): theirs[key] / time for key, time in ours.items() if key in theirs}
        if not ours:
            break

    for name in args.operations.split(","):
        cells = [{key: ratio for key, ratio in ratios.items() if key[1::2] == (name, way)} for way in WAYS]
        if all(cells):
            stream, graph = (statistics.geometric_mean(of_way.values()) for of_way in cells)
            (ranks, _, size, way), worst = min((cells[0] | cells[1]).items(), key=lambda cell: cell[1])
            print(f"{args.mode} {name:14} {stream:5.2f}x in a stream, {graph:5.2f}x in a graph;", end=" ")
            print(f"worst {worst:.2f}x ({ranks} ranks, {size} bytes, {way})")
    if not has_passed:
        sys.exit(1)
    sys.exit(TOO_SLOW if any(ratio < args.worst for ratio in ratios.values()) else 0)


if __name__ == "__main__":
    main()
