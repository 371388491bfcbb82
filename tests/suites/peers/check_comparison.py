"""Checks the results of a short comparison, and what its script makes of known figures and of bad input.

Usage: check_comparison.py COMPARE.PY RESULTS.JSON
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

SCRIPT, RESULTS = sys.argv[1], Path(sys.argv[2])
FOLDER = RESULTS.parent
# What the first release wrote for `run -n 2 -c all-reduce -s 1K --limits`.
FORMAT_1 = Path(__file__).parents[2] / "data/format-1.comparison.json"
PEERS = ["Intel MPI", "Open MPI", "oneCCL"]
NCCL_LOG = """\
4 hosts                             1024           67108864
stream all_reduce         40.0/20.0=0.5010000.0/20000.0=2.00
graph  all_reduce                      -  1000.0/8000.0=8.00
2 hosts                             1024           67108864
stream all_reduce                  240.4                  -
hosts all_reduce      1.00x in a stream,  8.00x in a graph; worst 0.50x (4 ranks, 1024 bytes, stream)
"""
GLOO_LOG = """\
8 ranks, PyTorch 2.13.0
                              Gloo, µs   oxccl, µs   ratio   empty, µs
all_reduce           1 KiB       500.0        10.0    50.0         5.6
send and back        4 MiB      2000.0      1000.0     2.0
"""


def compare(*arguments):
    return subprocess.run([SCRIPT, *arguments], capture_output=True, text=True, timeout=60, check=False)


def rows_of(report):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in report.splitlines()]


def stored(name, figures, machine="A <b> & c", format=1):
    fields = ["mode", "size", "library", "time_us", "limit_us"]
    rows = [dict(zip(fields, [*each, None]), ranks=2, collective="reduce") for each in figures]
    (FOLDER / name).write_text(json.dumps({"format": format, "setup": {"machine": machine}, "figures": rows}))
    return FOLDER / name


def words_in(plot):
    return [each.strip() for each in ElementTree.parse(plot).getroot().itertext()]


def every_library_was_timed_in_every_cell():
    figures = json.loads(RESULTS.read_text())["figures"]
    turns = [(mode, library) for mode in ["plain", "tcp"] for library in [*PEERS, "oxccl"]]
    counted = Counter((each["mode"], each["library"]) for each in figures if each["time_us"] > 0)
    assert counted == dict.fromkeys([*turns, ("windows", "oxccl")], 12), counted
    for each in figures:
        assert bool(each["limit_us"]) == (each["library"] == "oxccl" and each["mode"] != "tcp"), each


def ratios_are_against_the_fastest_peer_at_its_best():
    peers = [("plain", 8, "Open MPI", 8), ("plain", 8, "oneCCL", 9), ("plain", 1024, "oneCCL", 5)]
    ours = [("plain", 8, "oxccl", 1), ("plain", 1024, "oxccl", 20), ("windows", 8, "oxccl", 2, 0.5)]
    files = [stored("first", peers + ours), stored("second", [("plain", 1024, "oxccl", 10)])]
    summary = rows_of(compare("report", *files, "--plot", FOLDER / "plot.svg").stdout)[-2:]
    assert summary == [
        ["Plain buffers", "2", "2.00", "", "0.50", "reduce, 1 KiB", "oneCCL"],
        ["Windows", "2", "4.00", "16.00", "4.00", "reduce, 8 B", "Open MPI"],
    ], summary
    words = words_in(FOLDER / "plot.svg")
    assert {"mean 2.00×, worst 0.50×", "mean 4.00×, worst 4.00×", "A <b> & c"} <= set(words), words
    assert "How many times as fast oxccl is as the faster of oneCCL and Open MPI" in words, words


def format_1_is_read_whole():
    report = compare("report", FORMAT_1).stdout
    for name, text in json.loads(FORMAT_1.read_text())["setup"].items():
        assert f"- {name}: {text}\n" in report, report
    assert [row for row in rows_of(report) if row[0] == "all-reduce"] == [
        ["all-reduce", cell] for cell in ["0.77 (1.16)", "30%", "0.83 (1.07)", "29%", "12.1 (1.08)"]
    ], report
    assert [row[-1] for row in rows_of(report)[-3:]] == ["Open MPI", "Open MPI", "Intel MPI"], report


def the_sweep_times_every_call_beside_mpi():
    files, swept = [FOLDER / "1-host", FOLDER / "2-hosts"], []
    for file in files:
        flags = ["-i", "C", "-s", "100", "-r", "1", "-t", "1ms", "--hosts", file.name[0], "-o", file]
        done = compare("sweep", *flags)
        ratios = {row[0].partition(",")[0]: row[3] for row in rows_of(done.stdout) if len(row) == 4}
        for call in ["all-reduce", "barrier", "scatter-v", "mesh", "tagged", "max of i16"]:
            assert float(ratios[call]) > 0, done
        swept += [row[2:4] for row in rows_of(done.stdout) if row[:2] == ["Plain buffers", "2"]]
    summary = rows_of(compare("report", *files).stdout)[-2:]
    assert [row[1] for row in summary] == ["2", "2 ranks on 2 hosts"], summary
    assert [[row[2], row[4]] for row in summary] == swept, (summary, swept)
    assert "room for 1 to 9 calls" in compare("report", *files, "--plot", FOLDER / "plot.svg").stderr
    assert "interface is None" in compare("report", RESULTS, *files).stderr


def printed_tables_are_drawn():
    for log, expected in [
        (NCCL_LOG, ["all_reduce", "mean 2.00×, worst 0.50×", "hosts, in a graph", "64 MiB"]),
        (GLOO_LOG, ["8 ranks", "mean 10.00×, worst 2.00×", "send and back", "4 MiB"]),
    ]:
        (FOLDER / "log").write_text(log, encoding="utf-8")
        done = compare("draw", FOLDER / "log", "--plot", FOLDER / "drawn.svg", "--note", "Here")
        assert {*expected, "Here"} <= set(words_in(FOLDER / "drawn.svg")), done


def busy_times_every_library():
    done = compare("busy", "-w", "20", "-t", "10ms")
    assert [row[0] for row in rows_of(done.stdout)[-3:]] == ["oxccl", *PEERS[:2]], done


def bad_input_is_refused():
    for arguments, complaint in [
        (["run", "-n", "100000"], "must be from 2 to"),
        (["run", "-s", "5G"], "is not a size"),
        (["run", "-c", "shuffle"], "is not one of all-reduce"),
        (["run", "-o", FOLDER / "missing/out"], "cannot write"),
        (["run", "--kit", FOLDER], "there is no kit"),
        (["sweep", "--hosts", "3"], "must divide"),
        (["sweep", "-o", FOLDER], "cannot write"),
        (["draw", SCRIPT, "--plot", FOLDER / "none.svg"], "must have ratios"),
        (["report", SCRIPT], "does not hold the results"),
        (["report", stored("later", [], format=2)], "has format 2"),
        (["report", stored("here", []), stored("there", [], machine="D")], "but 'D' in"),
    ]:
        done = compare(*arguments)
        assert done.returncode != 0 and complaint in done.stderr and not done.stdout, done


every_library_was_timed_in_every_cell()
ratios_are_against_the_fastest_peer_at_its_best()
format_1_is_read_whole()
the_sweep_times_every_call_beside_mpi()
printed_tables_are_drawn()
busy_times_every_library()
bad_input_is_refused()
