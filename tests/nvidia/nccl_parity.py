"""What holds on both of PyTorch's backends, `nccl` with our library preloaded and `oxccl`, with two ranks on GPU 0.

nccl_parity.py BACKEND ENDING...    checks that a job whose rank 1 dies fails, and uses no result
"""

import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

# In seconds. The library ends a process 10 s after its stream has stopped.
PATIENCE = int(os.environ.get("TEST_PATIENCE", "25")) + 15


def check_graphs(group, check):
    """The group may have made no call yet. `check` compares a tensor with what it should be."""
    rank = dist.get_rank()
    for count in 6, 3 << 19:
        print("graph of", count, "elements", flush=True)
        source, graph = torch.zeros(count, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(total := source * 2, group=group)
            gathered, swapped = source.new_empty(2 * count), torch.empty_like(source)
            work = dist.all_gather_into_tensor(gathered, total + rank, group, async_op=True)
            # It would take the memory of that input, had the backend let go of it.
            squatter = torch.full_like(source, -1)
            work.wait()
            dist.reduce_scatter_tensor(block := torch.empty_like(source), gathered, group=group)
            dist.broadcast(from_last := source - squatter, 1, group, async_op=True).wait()
            swap = [
                dist.P2POp(dist.isend, source, 1 - rank, group),
                dist.P2POp(dist.irecv, swapped, 1 - rank, group),
            ]
            for work in dist.batch_isend_irecv(swap):
                work.wait()
        for step in range(1, 4):
            print("replay", step, flush=True)
            both = [(torch.arange(count) % 11 * step + peer).float() for peer in range(2)]
            source.copy_(both[rank])
            graph.replay()
            dist.all_reduce(direct := source.clone(), group=group)
            graph.replay()
            doubled = 2 * (both[0] + both[1])
            check(direct, both[0] + both[1])
            check(total, doubled)
            check(gathered, torch.cat([doubled, doubled + 1]))
            check(block, 2 * (doubled + rank))
            check(from_last, both[1] + 1)
            check(swapped, both[1 - rank])
        # Before its group may be destroyed.
        graph.reset()


def check_overlap_in_a_graph(group, check):
    """The calls are in two streams, which only the backend or the library can put in order."""
    tensors, graph = torch.zeros(2, 1000, device="cuda"), torch.cuda.CUDAGraph()
    dist.all_reduce(tensors, group=group)
    with torch.cuda.graph(graph):
        work = dist.all_reduce(tensors[0], group=group, async_op=True)
        dist.all_reduce(tensors[1], dist.ReduceOp.MAX, group)
        work.wait()
    for step in range(10):
        tensors.fill_(dist.get_rank() + step)
        graph.replay()
        check(tensors, torch.tensor([[2.0 * step + 1], [step + 1]]).expand(2, 1000))
    graph.reset()


# The ways in which rank 0 goes on. Each makes its call, lets rank 1 die, and may try to use the result.


def item(tensor, _graph, let_die, use):
    dist.all_reduce(tensor)
    let_die()
    use(tensor)


def replay(tensor, graph, let_die, use):
    graph.replay()
    let_die()
    use(tensor)


def receive(tensor, _graph, let_die, use):
    dist.recv(tensor, 1)
    let_die()
    use(tensor)


def other_thread(tensor, _graph, let_die, use):
    """The program is given the error, and does nothing about the thread that waits for the stream."""
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    threading.Thread(target=use, args=[tensor]).start()
    let_die()
    while not work.exception():
        time.sleep(0.01)


def destroy(tensor, _graph, let_die, use):
    dist.all_reduce(tensor)
    threading.Thread(target=use, args=[tensor], daemon=True).start()
    let_die()
    dist.destroy_process_group()


def just_return(tensor, _graph, let_die, _use):
    dist.all_reduce(tensor, async_op=True)
    let_die()


ENDINGS = {each.__name__: each for each in [item, replay, receive, other_thread, destroy, just_return]}


def run_rank(backend, ending, rank, folder):
    faulthandler.dump_traceback_later(PATIENCE - 2)
    signal.alarm(PATIENCE + 5)
    if backend == "oxccl":
        import oxccl.torch  # noqa: F401
    torch.cuda.set_device(0)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    tensor, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
    dist.all_reduce(tensor)
    if ending == "receive":
        (dist.send if rank else dist.recv)(tensor, 1 - rank)
    if ending == "replay":
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor)
    assert tensor[0].item() == 2
    if rank == 1:
        while not (folder / "called").exists():
            time.sleep(0.01)
        os._exit(9)

    def use(result):
        value = result[0].item()
        (folder / "used").write_text(str(value))

    ENDINGS[ending](tensor, graph, (folder / "called").touch, use)


def check_dead_peer(backend, ending):
    # PyTorch's NCCL backend sleeps four times this long before it ends the process.
    environment = os.environ | {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250"}
    with tempfile.TemporaryDirectory() as name:
        folder, command = Path(name), [sys.executable, "-uB", __file__, "--rank", backend, ending]
        with (folder / "log").open("w") as log:
            ranks = [
                subprocess.Popen([*command, rank, name], env=environment, stdout=log, stderr=log)
                for rank in "01"
            ]
        try:
            status = ranks[0].wait(PATIENCE)
        except subprocess.TimeoutExpired:
            status = None
        for rank in ranks:
            rank.kill()
            rank.wait()
        text = (folder / "log").read_text(errors="replace")
        story = f"{backend}, {ending}: rank 0 ended with {status}, and the log is:\n{text[-4000:]}"
        assert (folder / "called").exists(), f"the call was never made. {story}"
        assert not (folder / "used").exists(), f"the output was used. {story}"
        assert status, f"the job did not fail. {story}"
        assert "rank 1 died" in text, f"the cause is not named. {story}"


if __name__ == "__main__":
    if sys.argv[1] == "--rank":
        run_rank(*sys.argv[2:4], int(sys.argv[4]), Path(sys.argv[5]))
    else:
        for each in sys.argv[2:]:
            check_dead_peer(sys.argv[1], each)
