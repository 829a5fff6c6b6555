"""Loads pretrained networks quietly. Neither their own code nor a pickle is ever run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from structlearn.errors import InputError
from structlearn.optional import import_extra

SAFELY = {"trust_remote_code": False, "use_safetensors": True, "output_loading_info": True}
"""Options for `from_pretrained`, which then returns a report too."""


@contextmanager
def loading(name: str) -> Iterator[Any]:
    """Yield transformers, silenced, and make whatever fails in the block an `InputError`."""
    transformers = import_extra("transformers", "backbones", f"the backbone {name}")
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # or it lists another task's weights as unused
    logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # the hub's and the parsers' errors have no common type
        reason = " ".join(str(error).split())
        raise InputError(f"the backbone {name} cannot be loaded: {reason:.400}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def check_whole(name: str, report: dict[str, Any], prefix: str = "") -> None:
    """Refuse a network whose weights under `prefix` were not all loaded, and so are random."""
    keys = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if missing := sorted(key for key in keys if key.startswith(prefix) and "pooler" not in key):
        raise InputError(f"the backbone {name} lacks {len(missing)} weights, such as {missing[0]}")
