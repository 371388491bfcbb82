"""Checks the Python package on CUDA tensors and arrays, with two ranks on GPU 0.

torch_backend.py [--device cpu] [PART...]

Each part is a job of its own, with a log in $OUT. `--device cpu` runs those that need no GPU.
"""

import argparse
import copy
import faulthandler
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Now, since on a cold disk it takes longer than a part may.
import torch.distributed as dist
import torch.utils.flop_counter
from nccl_parity import ENDINGS, check_dead_peer, check_graphs, check_overlap_in_a_graph

import oxccl.torch

PATIENCE = int(os.environ.get("TEST_PATIENCE", "25"))
ELEMENTS = (1, 1000, (1 << 20) + 3)
SPIN_CYCLES = 50_000_000


def values(rank, elements, device, dtype=torch.float32):
    return ((torch.arange(elements) % 13) * (rank + 1) + rank).to(device, dtype)


def same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)


def strided(tensor):
    return tensor.new_zeros(len(tensor), 2)[:, 0].copy_(tensor)


def check_collectives(rank, device, elements, dtype, layout, async_op):
    def call(collective, *arguments):
        if work := collective(*arguments, async_op=async_op):
            work.wait()

    def blank(length=elements):
        return layout(torch.zeros(length, dtype=dtype, device=device))

    def own(length=elements):
        return layout(values(rank, length, device, dtype))

    each = [values(peer, elements, "cpu", dtype) for peer in range(2)]
    blocks = [values(peer, 2 * elements, "cpu", dtype).view(2, -1) for peer in range(2)]
    call(dist.all_reduce, tensor := own())
    same(tensor, each[0] + each[1])
    call(dist.reduce, tensor := own(), 1, dist.ReduceOp.MAX)
    same(tensor, each[rank])
    call(dist.broadcast, tensor := own(), 1)
    same(tensor, each[1])
    call(dist.all_gather_into_tensor, tensor := blank(2 * elements), own())
    same(tensor, torch.cat(each))
    call(dist.all_gather, tensors := [blank(), blank()], own())
    same(torch.cat(tensors), torch.cat(each))
    call(dist.reduce_scatter_tensor, tensor := blank(), own(2 * elements))
    same(tensor, blocks[0][rank] + blocks[1][rank])
    call(dist.all_to_all_single, tensor := blank(2 * elements), own(2 * elements))
    same(tensor, torch.cat([blocks[0][rank], blocks[1][rank]]))
    call(dist.gather, own(), tensors if rank == 0 else None, 0)
    call(dist.scatter, tensor := blank(), tensors[::-1] if rank == 0 else None, 0)
    same(tensor, each[1 - rank])


def collectives(rank, device, _store):
    for elements, dtype in zip(ELEMENTS, [torch.int64, torch.bfloat16, torch.float32], strict=True):
        for layout in torch.clone, strided:
            for async_op in False, True:
                print(elements, dtype, layout.__name__, async_op, flush=True)
                check_collectives(rank, device, elements, dtype, layout, async_op)
    dist.all_reduce(torch.zeros(0, device=device))
    dist.all_reduce(sparse := torch.eye(2, device=device)[rank].to_sparse())
    same(sparse.to_dense(), torch.ones(2))
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        dist.all_reduce(through_the_dispatcher := torch.ones(3, device=device))
    same(through_the_dispatcher, torch.full([3], 2.0))
    dist.all_gather_object(names := [None, None], f"rank {rank}")
    assert names == ["rank 0", "rank 1"]

    alone, both = [dist.new_group([peer]) for peer in range(2)][rank], dist.new_group([0, 1])
    dist.all_reduce(tensor := values(rank, 1000, device), group=alone)
    other = torch.ones_like(tensor)
    works = [dist.all_reduce(tensor, group=both, async_op=True), dist.all_reduce(other, async_op=True)]
    assert all(work.wait() for work in works)
    same(tensor, values(0, 1000, "cpu") + values(1, 1000, "cpu"))
    same(other, torch.full([1000], 2.0))


def messages(rank, device, _store):
    peer = 1 - rank
    for elements in ELEMENTS:
        for layout in torch.clone, strided:
            print(elements, layout.__name__, flush=True)
            sent, received = (
                layout(values(rank, elements, device)),
                layout(torch.zeros(elements, device=device)),
            )
            swap = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
            works = dist.batch_isend_irecv(swap)
            # The first use of a kernel can stop the process until its streams have ended.
            torch.ones(3, device=device).cumsum(0).erf()
            assert all(work.wait() for work in works)
            same(received, values(peer, elements, "cpu"))
            # The first message comes before its receive.
            if rank == 0:
                works = [dist.isend(sent + tag, 1, tag=tag) for tag in (1, 2)]
                assert all(work.wait() for work in works)
            for tag in (2, 1) if rank == 1 else ():
                assert dist.recv(received, None if tag == 1 else 0, tag=tag) == 0
                same(received, values(0, elements, "cpu") + tag)
    # Leaving must wait for a send that only a stream has waited for.
    dist.barrier()
    if rank == 0:
        dist.send(sent, 1)
    else:
        time.sleep(0.3)
        dist.recv(received, 0)
        same(received, values(0, elements, "cpu"))


def swaps(rank, device, _store):
    """Outside a batch, and with the first use of a kernel after each half."""
    unused = iter(["sin", "cos", "tan", "sinh", "cosh", "atan", "exp2", "log1p"])
    for elements in 1000, 4 << 20:
        for order in 1, -1:
            print(elements, "elements,", "send" if order == 1 else "receive", "first", flush=True)
            sent, received = values(rank, elements, device), torch.zeros(elements, device=device)
            works = []
            for post, tensor in [(dist.isend, sent), (dist.irecv, received)][::order]:
                works.append(post(tensor, 1 - rank))
                getattr(torch.ones(3, device=device), next(unused))()
            assert all(work.wait() for work in works)
            same(received, values(1 - rank, elements, "cpu"))


def transfers(rank, device, store):
    swaps(rank, device, store)
    messages(rank, device, store)


def one_queue(rank, device, store):
    """All streams share one of the GPU's queues, so whatever stops one stops them all."""
    transfers(rank, device, store)


def late_cuda(rank, device, store):
    """The group is made before CUDA is initialised."""
    torch.cuda.set_device(device)
    transfers(rank, device, store)


def beside_nccl(rank, device, _store):
    """The group is "cpu:oxccl,cuda:nccl", and is bound to the device."""
    for group in dist.group.WORLD, dist.split_group(split_ranks=[[0, 1]]), dist.new_group():
        ours = oxccl.torch._group.backend_of(group)
        before = ours._get_sequence_number_for_group()
        for where in "cpu", device:
            dist.all_reduce(tensor := values(rank, 1000, where), group=group)
            same(tensor, values(0, 1000, "cpu") + values(1, 1000, "cpu"))
            sent, received = values(rank, 1 << 22, where), torch.zeros(1 << 22, device=where)
            swap = [dist.P2POp(dist.isend, sent, 1 - rank, group)]
            swap += [dist.P2POp(dist.irecv, received, 1 - rank, group)]
            assert all(work.wait() for work in dist.batch_isend_irecv(swap))
            same(received, values(1 - rank, 1 << 22, "cpu"))
        assert ours._get_sequence_number_for_group() == before + 1, "NCCL has not had the CUDA tensor"
    dist.barrier()
    train(rank, device, torch.nn.parallel.DistributedDataParallel)


def mixed(rank, device, store):
    collectives(rank, device if rank == 0 else "cpu", store)
    transfers(rank, device if rank == 0 else "cpu", store)


def streams(rank, device, store):
    size = 1 << 20

    def ahead_of_the_peer(step):
        """Rank 1 starts only when rank 0's host has got to the end, so that may not block."""
        tensor, dropped = torch.ones(size, device=device), torch.full([size], 3.0, device=device)
        if step and rank == 1:
            store.wait([step])
        torch.cuda._sleep(SPIN_CYCLES)
        first = dist.all_reduce(tensor.add_(1), async_op=True)
        gathered = torch.zeros(2 * size, device=device)
        second = dist.all_gather_into_tensor(gathered, dropped, async_op=True).get_future()
        del dropped
        squatters = [torch.full([size], -1.0, device=device) for _ in range(4)]
        torch.cuda.current_stream().synchronize()
        assert not (step and rank == 0 and first.is_completed()), "it has finished without the peer"
        first.wait()
        dist.all_reduce(tensor.add_(1))
        doubled = second.then(lambda future: future.value()[0] * 2).wait()
        with torch.cuda.stream(other):
            first.wait()
            elsewhere = second.wait()[0] * 2
        if step and rank == 0:
            store.set(step, "")
        torch.cuda.synchronize()
        assert first.is_completed() and first.is_success() and len(squatters) == 4
        same(tensor, torch.full([size], 10.0))
        same(torch.stack([doubled, elsewhere]), torch.full([2, 2 * size], 6.0))

    # CUDA synchronises the device when it first loads a kernel.
    other = torch.cuda.Stream()
    for step in None, "first", "second":
        print("step", step, flush=True)
        ahead_of_the_peer(step)

    tensor = torch.ones(size, device=device)
    # Each call lets go of a few tensors whose works were dropped.
    for _ in range(8):
        dist.barrier()
    before = torch.cuda.memory_allocated()
    dist.all_reduce(tensor.clone(), async_op=True).wait()
    dist.all_reduce(tensor.clone())
    assert torch.cuda.memory_allocated() == before, "the tensors of calls that were waited for are kept"

    # A barrier waits for the stream in a new group, and in one whose only CUDA tensors were messages.
    group = dist.new_group()
    for messages_after in [torch.ones(1), torch.ones(1, device=device)], []:
        torch.cuda._sleep(SPIN_CYCLES)
        dist.barrier(group)
        assert torch.cuda.current_stream().query(), "the barrier has not waited for the stream"
        for message in messages_after:
            (dist.recv if rank else dist.send)(message, 1 - rank, group)

    with pytest.raises(oxccl.InvalidArgumentError, match="on both"):
        dist.all_gather_into_tensor(torch.zeros(2 * size), tensor)
    dist.all_reduce(tensor)
    same(tensor, torch.full([size], 2.0))


def graphs(rank, device, _store):
    check_graphs(group := dist.new_group(), same)
    check_overlap_in_a_graph(group, same)

    print("a future, and a tensor that is not contiguous", flush=True)
    tensor, graph = strided(torch.zeros(1000, device=device)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work = dist.all_reduce(tensor, async_op=True)
        doubled = work.get_future().wait()[0] * 2
        with pytest.raises(oxccl.InvalidArgumentError, match="tag 0"):
            dist.send(doubled, 1 - rank, tag=1)
    tensor.copy_(values(rank, 1000, device))
    graph.replay()
    same(doubled, 2 * (values(0, 1000, "cpu") + values(1, 1000, "cpu")))


def failures(rank, device, store):
    """A program that is given the error can destroy the group, and go on."""

    def stays_stopped_until_destroyed(group):
        time.sleep(0.3)
        assert not torch.cuda.current_stream().query(), "the stream has gone on after a failure"
        dist.destroy_process_group(group)
        torch.cuda.synchronize()

    tensor, long = torch.ones(1000, device=device), torch.ones(1 << 22, device=device)
    impatient, hurried, doomed = [dist.new_group() for _ in range(3)]
    (dist.recv if rank else dist.send)(tensor, 1 - rank, impatient)
    for group in hurried, doomed:
        dist.all_reduce(tensor, group=group)
    torch.cuda.synchronize()
    if rank == 1:
        store.wait(["called"])
        os._exit(0)

    print("a send times out", flush=True)
    impatient.set_timeout(timedelta(seconds=0.5))
    (work := dist.isend(long, 1, impatient)).wait()
    with pytest.raises(oxccl.Error, match="timed out .* send to rank 1"):
        work.wait(timedelta(seconds=5))
    with pytest.raises(oxccl.Error):
        dist.send(tensor, 1, impatient)
    stays_stopped_until_destroyed(impatient)

    print("a collective's own timeout passes", flush=True)
    (work := hurried.allreduce([tensor], dist.ReduceOp.SUM, timedelta(seconds=0.5))).wait()
    with pytest.raises(oxccl.Error, match="timed out"):
        work.wait(timedelta(seconds=5))
    stays_stopped_until_destroyed(hurried)

    print("the peer dies", flush=True)
    (work := dist.all_reduce(tensor, group=doomed, async_op=True)).wait()
    store.set("called", "")
    with pytest.raises(oxccl.RankLostError, match="rank 1"):
        work.wait(timedelta(seconds=5))
    with pytest.raises(RuntimeError, match="rank 1"):
        work.get_future().wait()
    with pytest.raises(oxccl.RankLostError, match="rank 1"):
        dist.all_reduce(tensor, group=doomed)
    stays_stopped_until_destroyed(doomed)


def train(rank, device, distribute):
    """Ends with the weights of one process that sees both ranks' samples."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 512), torch.nn.Tanh(), torch.nn.Linear(512, 512), torch.nn.Linear(512, 3)]
    alone = torch.nn.Sequential(*layers).to(device)
    shared = distribute(copy.deepcopy(alone))
    for samples in torch.randn(4, 2, 8, 64).to(device):
        for model, batch in (alone, samples.flatten(0, 1)), (shared, samples[rank]):
            model(batch).square().mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
            model.zero_grad()
    for expected, weight in zip(alone.parameters(), shared.parameters(), strict=True):
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-5)


def ddp(rank, device, _store):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    def with_hook(model):
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
        model.register_comm_hook(None, allreduce_hook)
        return model

    train(rank, device, lambda model: torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1))
    train(rank, device, with_hook)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(9, 1).to(device))
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    model(torch.full([9], rank + 1.0, device=device)).backward()
    same(model.module.weight.grad, torch.full([1, 9], 1.5))


def fsdp(rank, device, _store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        mesh = init_device_mesh(torch.device(device).type, (2,))
        for module in model[0], model[2], model:
            fully_shard(module, mesh=mesh)
        return model

    train(rank, device, shard)


def arrays(rank, device, _store):
    comm, total = oxccl.torch.communicator(), values(0, 1000, "cpu") + values(1, 1000, "cpu")
    stream, tensor = torch.cuda.Stream(), values(rank, 1000, device)
    torch.cuda._sleep(SPIN_CYCLES)
    comm.all_reduce(tensor.add_(1))
    same(tensor, total + 2)
    torch.cuda._sleep(SPIN_CYCLES)
    request = comm.in_stream(stream).all_reduce(tensor.sub_(2))
    with torch.cuda.stream(stream):
        same(tensor + 1, 2 * total + 1)
    assert request.wait() and comm.in_stream(stream.cuda_stream).barrier().wait()

    with ThreadPoolExecutor(2) as pool:
        tensors = [values(peer, 1000, device) for peer in range(2)]
        list(pool.map(oxccl.Communicator.all_reduce, oxccl.Communicator.local(2, timeout=5), tensors))
    same(torch.stack(tensors), torch.stack([total, total]))

    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        array, whole = cupy.asarray(values(rank, 1000, "cpu").numpy()), cupy.empty((2, 1000), "float32")
        comm.all_reduce(array)
        request = comm.in_stream(stream).all_gather(array, out=whole)
        same(torch.from_numpy(whole.get()), torch.stack([total, total]))
        assert request.wait()
        with pytest.raises(oxccl.InvalidArgumentError, match="not contiguous"):
            comm.all_reduce(whole[:, 0])

        print("CuPy captures a communicator's first call", flush=True)
        fresh = comm.split(0)
        stream.begin_capture()
        assert fresh.in_stream(stream).all_reduce(array).done()
        graph = stream.end_capture()
        for step in 2, 4:
            graph.launch(stream)
            same(torch.from_numpy(array.get()), step * total)


def times(rank, device, _store):
    for size in 1 << 10, 4 << 20, 64 << 20:
        tensor, samples = torch.zeros(size // 4, device=device), []
        for _ in range(50):
            dist.barrier()
            start = time.perf_counter()
            dist.all_reduce(tensor)
            torch.cuda.current_stream().synchronize()
            samples.append(time.perf_counter() - start)
        dist.all_reduce(slowest := torch.tensor(samples), dist.ReduceOp.MAX)
        if rank == 0:
            print(
                f"time of an all-reduce of {size} bytes: {statistics.median(slowest.tolist()) * 1e6:.0f} us"
            )


ANYWHERE = [fsdp, ddp, collectives, transfers, mixed]
ON_A_GPU = [beside_nccl, streams, graphs, failures, arrays, one_queue, late_cuda, times]
PARTS = {part.__name__: part for part in [*ANYWHERE, *ON_A_GPU]}


def run_rank(name, device, rank, meeting):
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    faulthandler.enable()
    if name == "one_queue":
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    options = {"backend": "oxccl", "timeout": timedelta(seconds=PATIENCE / 2)}
    if name == "beside_nccl":
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
        options |= {"backend": "cpu:oxccl,cuda:nccl", "device_id": torch.device(device)}
    if device != "cpu" and name != "late_cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(meeting, 2)
    dist.init_process_group(store=store, rank=rank, world_size=2, **options)
    try:
        PARTS[name](rank, device, store)
    except BaseException:  # noqa: BLE001 - pytest's failures are no `Exception`.
        traceback.print_exc()
        # The peer hears of it at once.
        os._exit(1)
    dist.destroy_process_group()


def run_part(name, device):
    """Says whether it has passed."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(os.environ.get("OUT", folder), f"torch-{name}.log")
        command = [
            sys.executable,
            "-u",
            __file__,
            name,
            "--device",
            device,
            "--meeting",
            f"{folder}/store",
            "--rank",
        ]
        with path.open("w") as log:
            ranks = [subprocess.Popen([*command, rank], stdout=log, stderr=log) for rank in "01"]
            codes = [rank.wait() for rank in ranks]
        lines = path.read_text(errors="replace").splitlines()
    shown = lines[-60:] if any(codes) else [line for line in lines if line.startswith("time of")]
    verdict = f"FAILED with {codes}" if any(codes) else "ok"
    print("\n".join([f"{name}: {verdict}, in {time.monotonic() - start:.0f} s", *shown]), flush=True)
    return not any(codes)


def run_ending(name):
    """Says whether it has passed."""
    start, verdict = time.monotonic(), "ok"
    try:
        check_dead_peer("oxccl", name)
    except AssertionError as error:
        verdict = f"FAILED: {error}"
    print(f"dead peer, {name}, in {time.monotonic() - start:.0f} s: {verdict}", flush=True)
    return verdict == "ok"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join([*PARTS, *ENDINGS]))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--meeting", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank is not None:
        return run_rank(options.parts[0], options.device, options.rank, options.meeting)
    everything = [part.__name__ for part in ANYWHERE] if options.device == "cpu" else [*PARTS, *ENDINGS]
    names = options.parts or everything
    # The jobs with a dead peer mostly sleep.
    with (
        ThreadPoolExecutor(len(ENDINGS)) as sleepers,
        ThreadPoolExecutor(min(os.cpu_count() // 3, 5) or 1) as pool,
    ):
        jobs = [sleepers.submit(run_ending, name) for name in names if name in ENDINGS]
        jobs += [
            pool.submit(run_part, name, options.device) for name in names if name not in [*ENDINGS, "times"]
        ]
    passed = [job.result() for job in jobs]
    # Alone on the GPU.
    passed += [run_part(name, options.device) for name in names if name == "times"]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
