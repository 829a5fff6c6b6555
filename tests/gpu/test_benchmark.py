"""The one command for a card, in its small run, and the docs that are made from its files."""

import json
import time

import pytest
import torch

from benchmarks import card, card_report, oracles


@pytest.mark.slow
def test_a_small_run_checks_times_and_reports(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    pytest.importorskip("torchcrf")
    assert card.main(["--sizes", "small", "--out", str(tmp_path)]) == 0
    (path,) = tmp_path.iterdir()
    result = json.loads(path.read_text())
    assert (result["card"] is not None) == torch.cuda.is_available()
    assert result["versions"]["torch"].startswith(torch.__version__.split("+")[0])
    assert {"conformance", "benchmark", "compiled step"} <= result["checks"].keys()
    rows = result["timings"]
    assert len({row["oracle"] for row in rows}) == sum(len(kind.oracles) for kind in oracles.SIZES)
    assert {row["contender"] for row in rows} >= {"numba", "torch", "pytorch-crf", "broadcast"}
    assert all(row["quartiles"][0] <= row["median"] <= row["quartiles"][1] for row in rows)
    capsys.readouterr()
    card_report.main([str(path), "--plot", str(tmp_path / "plot.png")])
    assert "decoding, against pytorch-crf" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_failed_check_is_written_down_and_fails_the_command(tmp_path, monkeypatch):
    def wrong(*_):
        raise AssertionError("another answer")

    for name in ("run_tests", "compiled_step", "captured_step"):
        monkeypatch.setattr(card, name, lambda *_: {})
    monkeypatch.setattr(oracles.Timings, "measure_all", wrong)
    assert card.main(["--out", str(tmp_path)]) == 1
    (result,) = card_report.read(tmp_path.iterdir())
    assert result["checks"]["benchmark"]["error"] == "AssertionError: another answer"
    assert "| benchmark | FAILED |" in card_report.summary([result])


def test_an_interrupted_run_keeps_the_parts_that_ended(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(card, "run_tests", lambda *_: {"summary": "1 passed"})
    monkeypatch.setattr(card, "compiled_step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        card.main(["--out", str(tmp_path)])
    (result,) = card_report.read(tmp_path.iterdir())
    assert [name for name, check in result["checks"].items() if check["passed"]] == ["conformance"]


def test_tests_that_run_out_of_time_do_not_pass():
    with pytest.raises(AssertionError, match="ran out of time"):
        card.run_tests("cpu", time.monotonic())


def test_the_table_divides_each_peer_by_the_card():
    size = {"B": 64, "T": 256, "K": 32}
    times = [("cuda", "triton", 0.002), ("cuda", "pytorch-crf", 0.12), ("cpu", "numba", 0.005)]
    rows = [
        {"oracle": "Viterbi", "size": size, "device": on, "contender": name, "median": seconds}
        for on, name, seconds in [*times, ("cpu", "pytorch-crf", 9.0)]
    ]
    result = {"card": "Invented", "machine": "", "threads": 1, "versions": {}, "checks": {}}
    page = card_report.page_for([result | {"centres": [size], "timings": rows}])
    assert "| decoding, against pytorch-crf there | 60× |" in page
    assert "| decoding, against Numba on the CPU | 2.5× |" in page


def test_the_docs_show_the_cards_that_have_run_and_no_others():
    results = card_report.read(card_report.CARDS.glob("*.json"))
    page = card_report.PAGE.read_text("utf-8")
    assert page == card_report.page_for(results), "run: python -m benchmarks.card_report"
    assert card_report.SECTION.search(page)


@pytest.mark.parametrize("found", [[2.01, 1], [2, 1.1], [float("nan"), 1]])
def test_a_wrong_answer_is_never_timed(found):
    with pytest.raises(AssertionError, match="another answer"):
        oracles.check_answer(torch.tensor(found), torch.tensor([2.0, 1]), "a peer")
