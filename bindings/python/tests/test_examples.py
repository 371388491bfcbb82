"""The examples that need `transformers`, with the real model."""

import re
from pathlib import Path

import pytest
from ranks import torchrun

EXAMPLES = Path(__file__).parents[3] / "examples/python"

pytestmark = pytest.mark.slow


def test_the_model_learns_a_text_and_recites_it_in_parallel(tmp_path):
    (tmp_path / "text").write_text("Every rank of the job gets the very same sum. " * 20)
    learn = ["--text=text", "--steps=6", "--batch=1", "--length=22", "--save=model"]
    output = torchrun(tmp_path, EXAMPLES / "finetune_ddp.py", *learn)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 6 and losses[-1] < losses[0] / 1.5

    recite = [
        "--model=model",
        "--prompt=Every rank of the job gets the very same sum. Every",
        "--tokens=5",
        "--check",
    ]
    assert "Every rank of the job gets\n" in torchrun(tmp_path, EXAMPLES / "generate_tp.py", *recite)
