"""Several processes on one run, through real torchrun."""

import subprocess
import sys
import time

import psutil
import pytest

from midstream.extract import extract, train
from midstream.store import verify
from support.files import contents

pytestmark = pytest.mark.slow


def torchrun(ranks, *args, restarts=0):
    launch = (
        f"--nproc-per-node {ranks} --max-restarts {restarts} --rdzv-backend c10d --rdzv-endpoint "
        "127.0.0.1:0 --local-addr 127.0.0.1"
    )
    return subprocess.Popen(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch.split(),
            "-m",
            "--",
            "midstream.cli",
            *map(str, args),
        ]
    )


@pytest.fixture(scope="module")
def alone(llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone") / "s"
    assert (
        subprocess.run([sys.executable, "-m", "midstream.cli", *map(str, command(llama, out))]).returncode
        == 0
    )
    return contents(out)


def command(llama, out):
    return "extract", "--model", llama, "--out", out, "--sample", 700, "--part-rows", 64, "--run", "mine"


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """torchrun gives each of several ranks one thread, and bits can depend on the number."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


def test_two_ranks_with_one_killed_end_equal_to_one_process(llama, alone, tmp_path):
    out = tmp_path / "s"
    with torchrun(2, *command(llama, out), restarts=1) as launcher:
        while len(done := list(out.glob("runs/*/*/parts/[0-9]*.json"))) < 10 and launcher.poll() is None:
            time.sleep(0.005)
        written = {path: path.stat().st_mtime_ns for path in done}
        psutil.Process(launcher.pid).children()[-1].kill()
        assert b'"complete": false' in next(out.glob("runs/*/*/manifest.json")).read_bytes()
    assert launcher.returncode == 0 and contents(out) == alone
    assert written == {path: path.stat().st_mtime_ns for path in done}


def test_unrelated_commands_on_one_run_cannot_damage_it(llama, alone, tmp_path):
    out = tmp_path / "s"
    twins = [
        subprocess.Popen([sys.executable, "-m", "midstream.cli", *map(str, command(llama, out))])
        for _ in range(2)
    ]
    while not list(out.glob("runs/*/*/manifest.json")) and twins[0].poll() is None:
        time.sleep(0.005)
    with pytest.raises(Exception, match="already exists"):
        extract(llama, out=out, run="mine", sample=5)
    assert [each.wait() for each in twins] == [0, 0] and verify(out).height == 1 and contents(out) == alone


@pytest.mark.thorough
def test_ranks_divide_the_training_grid(tmp_path):
    assert (
        torchrun(
            2, "train", "--out", tmp_path / "two", "--depths", 1, "--widths", "2,4", "--steps", 30
        ).wait()
        == 0
    )
    train(out=tmp_path / "one", depths=1, widths="2,4", steps=30)
    assert contents(tmp_path / "one") == contents(tmp_path / "two") and len(contents(tmp_path / "one")) >= 6
