"""Every kernel that the launchers can choose compiles for real cards, once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {
    "chain": {"viterbi_rows", "margin_rows", "sum_rows", "label_marginals", "edge_marginals"},
    "boxes": {
        *("bound_bands", "score_boxes", "pick_boxes", "margin_maps"),
        *("sum_boxes", "sum_parts", "count_boxes", "share_counts"),
    },
}
SHARED_MEMORY = 48 * 1024  # what every card gives a program without being asked for more


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("family", KERNELS)
def test_kernels_compile_once_and_fit_without_spilling(family, capability, tmp_path):
    pytest.importorskip("triton", reason="Triton is not installed")
    run = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compiler", family, str(capability), "--json"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert {kernel["kernel"] for kernel in report["kernels"]} == KERNELS[family]
    assert [kernel for kernel in report["kernels"] if kernel["shared"] > SHARED_MEMORY] == []
    assert [kernel for kernel in report["kernels"] if kernel["stack"]] == []
    assert report["recompiled"] == []
