"""What the programs of nccl.sh share. Each is one of two ranks: PROGRAM RANK MEETING-FOLDER [MODE]"""

import faulthandler
import sys
import time
import traceback
from pathlib import Path

RANK, MEETING = int(sys.argv[1]), Path(sys.argv[2])
PEER = 1 - RANK

# A case that takes longer is most likely stuck, so its threads are shown.
PATIENCE = 12

failures = []


def noting(assertion):
    """It fails the case but does not end it, or this rank's calls would no longer match its peer's."""

    def check(*arguments, **options):
        try:
            assertion(*arguments, **options)
        except AssertionError as error:
            print(*traceback.format_stack(limit=3)[:-1], error, sep="")
            failures.append(error)

    return check


def run(cases):
    """Goes on after a failure, and exits with whether there was any."""
    faulthandler.enable()
    for case in cases:
        print("begin", case.__name__)
        faulthandler.dump_traceback_later(PATIENCE)
        start, before = time.monotonic(), len(failures)
        try:
            case()
        except Exception as error:  # noqa: BLE001
            traceback.print_exc(limit=-4)
            failures.append(error)
        outcome = "ok" if len(failures) == before else "FAILED"
        print(f"{outcome} {case.__name__} {time.monotonic() - start:.1f}s")
    sys.exit(bool(failures))


def from_rank_0(name, make):
    """The bytes that `make` gives on rank 0."""
    if RANK == 0:
        (MEETING / "draft").write_bytes(make())
        (MEETING / "draft").rename(MEETING / name)
    while not (MEETING / name).exists():
        time.sleep(0.01)
    return (MEETING / name).read_bytes()
