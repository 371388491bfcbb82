"""Sums an array over all ranks, and then again while doing something else.

oxccl run -n 4 -- python all_reduce.py
"""

from array import array

import oxccl

with oxccl.Communicator.from_env() as comm:
    numbers = array("f", [comm.rank + 1] * 1000)
    comm.all_reduce(numbers)
    print(f"rank {comm.rank}: 1 + ... + {comm.size} = {numbers[0]:g}\n", end="")

    request = comm.start.all_reduce(numbers, "avg")
    expected = sum(range(comm.size + 1))
    request.wait()
    assert set(numbers) == {expected}
