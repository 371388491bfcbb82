"""The recipes of `docs/pytorch.md`. Those that are marked slow need the packages of the stage `frameworks`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import PATIENCE

HERE = Path(__file__).parent
RECIPES = HERE.parents[2] / "examples/python/frameworks"
TOOLS = Path(sys.executable).parent
LOG_LINE = "oxccl takes the place of Gloo"


def run(folder, *command, **variables):
    """The lines that give results, and how often the switch was logged."""
    folder.mkdir(exist_ok=True)
    variables |= {"PATH": f"{TOOLS}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=5 * PATIENCE,
        check=False,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    return [line for line in job.stdout.splitlines() if line.startswith("result:")], job.stderr.count(
        LOG_LINE
    )


def on_two_ranks(*program):
    return "oxccl", "run", "-n", "2", "--", sys.executable, *program


def carried_calls(traces):
    subprocess.run([TOOLS / "oxccl", "trace", traces], check=True, timeout=PATIENCE)
    return {event["name"] for event in json.loads((traces / "trace.json").read_text())["traceEvents"]}


def test_hugging_face_gives_gloos_results_under_the_switch(tmp_path):
    jobs = {"with_trainer": 2, "with_accelerate": 2, "with_tp_plan": 3}
    command = [sys.executable, HERE / "programs_in_turn.py"]
    command += [f"{RECIPES / name}.py:{ranks}" for name, ranks in jobs.items()]
    theirs = run(tmp_path / "gloo", *command, OXCCL_REPLACE="")
    ours = run(tmp_path / "oxccl", *command, OXCCL_REPLACE="gloo")
    assert (theirs[1], ours) == (0, (theirs[0], sum(jobs.values())))
    assert [line.split()[1] for line in ours[0]] == ["2", "2", "3"] and "Paris" in ours[0][2]
    assert not list(tmp_path.glob("gloo/*/*"))
    assert all("all_reduce" in carried_calls(tmp_path / "oxccl" / name) for name in jobs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lightning", "deepspeed"])
def test_a_framework_gives_gloos_results_under_the_switch(name, tmp_path):
    command = on_two_ranks(RECIPES / f"with_{name}.py")
    theirs, _ = run(tmp_path, *command, OXCCL_REPLACE="")
    assert run(tmp_path, *command, OXCCL_REPLACE="gloo", OXCCL_TRACE="traces") == (theirs, 2)
    assert theirs[0].startswith("result: 2 ranks")
    assert carried_calls(tmp_path / "traces") & {"all_reduce", "reduce_scatter"}


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["1", "2"])
@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_a_servers_distributed_layer(server, hosts, tmp_path):
    variables = {"VLLM_TARGET_DEVICE": "cpu", "SGLANG_USE_CPU_ENGINE": "1", "TEST_HOSTS": hosts}
    results, _ = run(
        tmp_path, *on_two_ranks(HERE / "server_layers.py", server), OXCCL_REPLACE="gloo", **variables
    )
    assert results == ["result: 2 ranks"]


@pytest.mark.slow
def test_torchft(tmp_path):
    assert run(tmp_path, *on_two_ranks(RECIPES / "with_torchft.py"))[0] == ["result: 2 ranks, total 4"]


@pytest.mark.slow
def test_mpi4py(tmp_path):
    results, _ = run(tmp_path, "mpiexec", "-n", "2", sys.executable, RECIPES / "with_mpi4py.py")
    assert results == ["result: 2 ranks, in the order [1, 0]"]
