"""Prints pip constraints that hold each dependency at the oldest version that it allows."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["backbones"], *extras["plot"]]:
    name, floor = requirement.split(">=")  # one without a floor is an error
    print(f"{name}=={floor}")
