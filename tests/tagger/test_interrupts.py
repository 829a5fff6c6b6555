"""Ctrl-C and SIGTERM during training and saving."""

import os
import signal

import pytest

import structlearn as sl
from structlearn.cli import main
from structlearn.errors import ConvergenceWarning
from structlearn.tasks.tagging.training import BestPass
from tests.tagger.test_tagger import X, Y


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    lines = ["".join(map("{}\t{}\n".format, *pair)) for pair in zip(X, Y, strict=True)]
    (tmp_path / "train.txt").write_text("\n".join(lines))
    wanted = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in wanted.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def signal_at_pass_3(monkeypatch, number):
    monkeypatch.setattr(
        BestPass, "__call__", lambda _, check: check.passes == 3 and signal.raise_signal(number)
    )


TRAIN = "tag train train.txt -o model -q -C 1 --solver gradient --dev train.txt --max-passes 9"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_the_best_model(monkeypatch, number, status):
    signal_at_pass_3(monkeypatch, number)
    assert main(TRAIN.split()) == status
    assert sl.Tagger.load("model").predict(X) == Y
    assert sorted(os.listdir()) == ["model", "train.txt"]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_two_sigterms_while_saving_wait_for_the_file(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: [signal.raise_signal(signal.SIGTERM) for _ in "12"])
    assert main(TRAIN.split()) == 143
    assert sl.Tagger.load("model").predict(X) == Y
    assert sorted(os.listdir()) == ["model", "train.txt"]


def test_a_programs_own_handler_is_left_alone(monkeypatch):
    calls = []
    signal.signal(signal.SIGTERM, handler := lambda number, _: calls.append(number))
    signal_at_pass_3(monkeypatch, signal.SIGTERM)
    tagger = sl.Tagger(solver="gradient", max_passes=6).fit(X, Y, dev=(X, Y))
    assert (calls, tagger.result_.history[-1].passes) == ([signal.SIGTERM], 6)
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.filterwarnings("ignore:FrankWolfe stopped")
def test_a_model_that_made_no_step_is_no_success(capsys):
    assert main(["tag", "train", "train.txt", "-o", "model", "--max-seconds", "0"]) == 1
    assert "before its first step" in capsys.readouterr().err
    assert os.listdir() == ["train.txt"]
    with pytest.warns(ConvergenceWarning, match="learnt nothing"):
        sl.Tagger(max_seconds=0).fit(X, Y).save("model")
