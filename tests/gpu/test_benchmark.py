import json

import pytest
import torch

from benchmarks import oracles


def test_a_tiny_run_checks_and_reports_every_oracle(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    oracles.main(["--tiny", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "oracles.json").read_text())["results"]
    assert len({row["oracle"] for row in results}) == 7
    assert {row["contender"] for row in results} >= {"numba", "torch", "torch-struct", "broadcast"}
    assert all(row["quartiles"][0] <= row["median"] <= row["quartiles"][1] for row in results)
    assert (tmp_path / "oracles.png").read_bytes().startswith(b"\x89PNG")
    assert ("CPU half only" in capsys.readouterr().out) != torch.cuda.is_available()


@pytest.mark.parametrize("found", [[2.01, 1], [2, 1.1], [float("nan"), 1]])
def test_a_wrong_answer_is_never_timed(found):
    with pytest.raises(SystemExit, match="another answer"):
        oracles.check_answer(torch.tensor(found), torch.tensor([2.0, 1]), "a peer")
