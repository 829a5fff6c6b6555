"""Threads, forked and spawned workers, and installs that cannot be written to."""

import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import structlearn as sl
from structlearn.kernels.runtime import threads
from tests.integration.networks import KINDS, assert_same

ROOT = Path(__file__).parents[2]
MUCH_WORK = 1e12
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def large_scores(kind, seed):
    """Enough work to be spread over threads."""
    shapes = {"chain": [(16, 200, 20), (20, 20), (20,), (20,)], "boxes": [(16, 32, 32), (32, 32)]}
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes[kind]]


def solve(kind, seed):
    first, *rest = large_scores(kind, seed)
    s = KINDS[kind].structure(first.requires_grad_(), *rest)
    y = s.argmax()
    losses = sl.crf_loss(s, y, "none") + sl.hinge_loss(s, y, "none")
    return [y, losses.detach(), *torch.autograd.grad(losses.sum(), first)]


@pytest.fixture
def shares(monkeypatch):
    """How many threads each kernel call was spread over, if more than one."""
    asked, team = [], threads._team

    def counting(process):
        return lambda work, count: (asked.append(count), team(process)(work, count))

    monkeypatch.setattr(threads, "_team", counting)
    return asked


@pytest.mark.parametrize("kind", KINDS)
def test_the_thread_count_is_respected_unchanged_and_without_effect(kind, set_threads, shares):
    set_threads(1)
    expected = solve(kind, 0)
    assert not shares
    for count in (2, 3):
        set_threads(count)
        assert_same(solve(kind, 0), expected, 0)
        assert max(shares) == torch.get_num_threads() == count


@pytest.mark.parametrize("kind", KINDS)
def test_calls_from_several_threads_do_not_disturb_each_other(kind, set_threads):
    set_threads(2)
    expected = [solve(kind, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(solve, [kind] * 12, [*range(4)] * 3)), expected * 3, 0)


@pytest.fixture(params=["torch's threads", "no C interface", "no library"])
def any_team(request, monkeypatch):
    """Torch's threads, and the pool that stands in for them on platforms such as Windows."""

    def unloadable(path):
        raise OSError(path)

    loaders = {"no C interface": lambda path: object(), "no library": unloadable}
    if request.param in loaders:
        monkeypatch.setattr(threads.ctypes, "CDLL", loaders[request.param])
    threads._team.cache_clear()
    yield
    threads._team.cache_clear()


@pytest.mark.usefixtures("any_team")
class TestRunRows:
    def test_shares_run_at_once_and_cover_every_row_once(self, set_threads):
        set_threads(2)
        meeting, covered = threading.Barrier(2, timeout=30), []
        threads.run_rows(lambda *ends: (meeting.wait(), covered.extend(range(*ends))), 7, MUCH_WORK)
        assert sorted(covered) == list(range(7))

    def test_threads_that_have_no_share_stay_out_of_python(self, set_threads):
        set_threads(16)
        entered = set()
        threads._team(os.getpid())(
            lambda: (entered.add(threading.get_ident()), time.sleep(0.01)), 3
        )
        assert 1 <= len(entered) <= 3

    @pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
    def test_an_error_in_any_share_reaches_the_caller(self, set_threads, error):
        def fail_last(first, last):
            if last == 8:
                raise error

        set_threads(2)
        with pytest.raises(error):
            threads.run_rows(fail_last, 8, MUCH_WORK)


class Solving:
    """A data set whose items are found by kernels, on two threads."""

    def __len__(self):
        return len(KINDS)

    def __getitem__(self, index):
        kind = list(KINDS)[index]
        plain = solve(kind, 0)
        s = KINDS[kind].structure(*large_scores(kind, 0))
        torch.set_num_threads(2)  # torch's own large ops would now hang in a forked worker
        spread = s.argmax()
        torch.set_num_threads(1)
        return [*plain, spread]


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_data_loader_workers_run_kernels_after_the_parent_has(method, set_threads):
    set_threads(2)
    expected = [solve(kind, 0) for kind in KINDS]
    loader = DataLoader(Solving(), None, num_workers=1, multiprocessing_context=method, timeout=300)
    assert_same(list(loader), [[*each, each[0]] for each in expected], 0)


def run_script(script, folder=ROOT, **environment):
    environment = {k: v for k, v in (os.environ | environment).items() if v is not None}
    command = [sys.executable, "-c", script]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@needs_fork
def test_a_fork_before_the_first_import_does_not_hang():
    script = """
import os, signal, torch
torch.set_num_threads(2)
torch.ones(10**6).exp()
if os.fork() == 0:
    signal.alarm(60)
    from structlearn.kernels.runtime.threads import run_rows
    covered = []
    run_rows(lambda *ends: covered.extend(range(*ends)), 4, 1e12)
    print(*sorted(covered), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_script(script) == ["0", "1", "2", "3"]


@pytest.mark.slow
@pytest.mark.parametrize("home_is_writable", [True, False])
def test_a_read_only_install_compiles_and_caches_where_it_can(tmp_path, home_is_writable):
    package, home = tmp_path / "structlearn", tmp_path / "home"
    shutil.copytree(ROOT / "structlearn", package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not bind the superuser, but nobody can write into a folder that is a file.
    for source in list(package.rglob("__init__.py")):
        (source.parent / "__pycache__").touch()
    home.mkdir() if home_is_writable else home.touch()
    script = """
import torch, structlearn as sl
print(sl.__file__)
torch.set_num_threads(2)  # with this many rows, two threads ask for the compilation at once
emissions = torch.eye(2).repeat(10**4, 1, 1)
print(*sl.Chain(emissions, torch.zeros(2, 2), backend="numba").argmax()[-1].tolist())
print(*sl.Boxes(torch.tensor([[[-1.0, 2]]]), backend="numba").argmax()[0].tolist())
"""
    places = {"HOME": str(home), "XDG_CACHE_HOME": None, "NUMBA_CACHE_DIR": None}
    where, *outputs = run_script(script, tmp_path, PYTHONPATH=str(tmp_path), **places)
    assert Path(where).parent == package
    assert "".join(outputs) == "01" + "1021"
    assert not list(package.rglob("*.nbi"))
    assert bool(list(tmp_path.rglob("*.nbi"))) == home_is_writable
