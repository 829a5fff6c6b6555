import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "torch-models.md"


@pytest.mark.filterwarnings("ignore:.*axis name", "ignore::FutureWarning")
def test_the_code_in_the_manual_runs():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names)
    assert names["mask"].tolist() == [[False, True, False, True, False]]
    assert [len(row) for row in names["by_word"]] == [2]
    assert {node.domain for node in names["program"].model_proto.graph.node} == {""}
