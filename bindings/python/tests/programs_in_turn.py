"""Runs programs, unedited, one after another as jobs of forked ranks, so that all share one slow import.

programs_in_turn.py PROGRAM:RANKS...

Each job's traces, if oxccl carries its calls, go to a folder with the program's name.
"""

import os
import runpy
import socket
import sys
from pathlib import Path

from ranks import on_processes
from transformers import LlamaForCausalLM, Trainer  # noqa: F401


def run(program, size):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)

        @on_processes(size)
        def _(rank):
            variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": reserved.getsockname()[1]}
            variables |= {"OXCCL_TRACE": Path(program).stem}
            os.environ.update({name: str(value) for name, value in variables.items()})
            sys.argv = [program]
            runpy.run_path(program, run_name="__main__")


for job in sys.argv[1:]:
    program, _, size = job.rpartition(":")
    run(program, int(size))
