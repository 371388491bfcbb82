"""Runs a function on several ranks: as threads, or as processes that are forked to save importing PyTorch."""

import multiprocessing
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import oxccl

PATIENCE = 120
"""Seconds. Far more than anything here takes on a loaded machine: it turns a hang into a failure."""

# Tests that were started with `&` or `nohup` have Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


def on_threads(size):
    """Calls the decorated function at once, with a communicator, on each of `size` threads."""

    def run(body):
        def run_rank(comm):
            try:
                body(comm)
            except BaseException:
                comm.abort()
                raise

        with ThreadPoolExecutor(size) as pool:
            futures = [
                pool.submit(run_rank, comm) for comm in oxccl.Communicator.local(size, timeout=PATIENCE)
            ]
        errors = [future.exception() for future in futures if future.exception()]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, oxccl.AbortedError))

    return run


def on_processes(size, exit_codes=None):
    """Calls the decorated function at once, with a rank, in each of `size` processes."""

    def run(body):
        def run_rank(rank):
            try:
                body(rank)
            except BaseException:  # noqa: BLE001 - pytest's failures are no `Exception`.
                traceback.print_exc()
                raise SystemExit(1) from None

        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=run_rank, args=[rank]) for rank in range(size)]
        deadline = time.monotonic() + 3 * PATIENCE
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(deadline - time.monotonic())
            assert [process.exitcode for process in processes] == (exit_codes or [0] * size)
        finally:
            for process in processes:
                process.kill()

    return run


def in_group(size, exit_codes=None, prepare=lambda rank: None, **options):
    """Like `on_processes`, between `init_process_group` and `destroy_process_group`."""
    import torch.distributed as dist

    def run(body):
        with tempfile.TemporaryDirectory() as folder:

            @on_processes(size, exit_codes)
            def _(rank):
                prepare(rank)
                defaults = {"init_method": f"file://{folder}/store", "timeout": timedelta(seconds=PATIENCE)}
                dist.init_process_group(
                    rank=rank, world_size=size, **{"backend": "oxccl"} | defaults | options
                )
                body(rank)
                if dist.is_initialized():
                    dist.destroy_process_group()

    return run


def torchrun(folder, *arguments):
    """The output of a job of two ranks."""
    meet = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meet, *arguments]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as job:
        try:
            output, _ = job.communicate(timeout=5 * PATIENCE)
        finally:
            # Unlike a kill, this lets it end its ranks.
            job.terminate()
    assert job.returncode == 0, output
    return output


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)
