import os
import subprocess
import sys

import pytest
import torch

from structlearn.cli import main
from structlearn.kernels.chain import numba_backend
from structlearn.tasks import doctor


@pytest.mark.slow
def test_doctor_checks_every_back_end_that_can_run(working_interpreter):
    """This is also the one test of Triton's interpreter as a user starts it."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "structlearn", "doctor"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0
    assert [line for line in run.stderr.splitlines() if "compiling kernels" not in line] == []
    assert f"torch {torch.__version__.split('+')[0]}" in run.stdout
    assert run.stdout.count("the back end chosen is numba") == len(doctor._FAMILIES)
    assert run.stdout.count("through its interpreter") == len(doctor._FAMILIES)
    assert run.stdout.count(" ok, ") >= 8 * 4


@pytest.mark.parametrize("fault", [1.01, float("nan")])
def test_doctor_finds_a_wrong_gradient(monkeypatch, capsys, fault):
    sound = numba_backend.forward_backward

    def faulty(*arguments):
        values, of_emissions, *others = sound(*arguments)
        return values, of_emissions * fault, *others

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(numba_backend, "forward_backward", faulty)
    assert main(["doctor"]) == 1
    wrong = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "WRONG" in line]
    assert wrong == ["crf_loss"]


@pytest.mark.cuda
def test_doctor_on_a_card(card, capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "chain: the back end chosen is triton" in report
    assert "torch instead" not in report
