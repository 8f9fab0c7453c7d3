"""Kills, full disks, damaged files and readers during writes: counts wrong numbers and lost work.

Each fault hits a real command on a tiny model, and what can then be read is compared with an unbroken run.
"""

import argparse
import os
import random
import re
import resource
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import autoencoders, models  # noqa: E402
from support.commands import Command  # noqa: E402
from support.files import contents  # noqa: E402
from support.hub import Hub  # noqa: E402
from support.readings import Readings, read_everything  # noqa: E402

EXTRACT = "extract --model {model} --out {out} --part-rows 128 --at all,mean"
FIRST = f"{EXTRACT} --run first --sample 150"
PROBE = "probe {out} --run first --target intermediate"
LABEL = "label {out} --run first --sql"
EXPORT = "export {out} --run first --at all --out {out}/exports/a.safetensors --overwrite --where"
PUSH = "push {out} me/acts --with-readout"
ONE_TOY = "--models {out}-toys --depths 1 --widths 2 --steps 300 --sample 60"
RESULTS = "analyses/[!.]*/analysis.json"
SECOND = "runs/second/*/parts/[0-9]*.json"
ANALYSES = (
    "probe --target form --layers 1",
    "lens --target answer",
    "swap --sample 1 --points 8 --controls 1",
    "tune-lens --steps 2",
    "transfer --target a --across 'b % 2' --layers 1",
    "pca --color form --layers 1",
    "umap --color form --layers 0 --sites resid_pre --at op1",
    "attribute --run heads --target a",
    "attention --run heads --to previous",
    "apply-probe --probe {probe} --where 'b > 4'",
    "patch --source 3 --target 11 --at last --layers 1",
    "ablate --heads 1.0 --answer a --sample 4 --controls 2",
    "circuit --sample 8 --edges 20 --steps 2 --controls 1 --metric kl --out {out}/circuit.json",
    "direction --target a --value 3 --layers 1 --out {out}/direction.npy",
    "steer --layer 1 --direction a --value 3 --watch 1 --sample 4",
    "align --target intermediate --layers 1 --steps 4 --sample 10",
    "erase --target a --layers 1 --sample 8",
    "evidence --target intermediate --sample 10",
    "features --sae {sae} --min-explained -inf --target a",
    "compare --run heads,first",
    "jacobian-lens --sample 3",
    "report --out {out}/report.html",
)
SCENARIOS = {
    # The command, whether it starts from a store, and the files that mark finished work.
    "extract": (f"{EXTRACT} --run second --sample 400", True, SECOND),
    "windows": (f"{EXTRACT} --run second --prompts {{texts}} --window 16", True, SECOND),
    "generate": (f"{EXTRACT} --run second --sample 60 --generate 8", True, SECOND),
    "overwrite": (
        f"{EXTRACT} --run first --sample 300 --overwrite",
        True,
        "runs/first/2-*/parts/[0-9]*.json",
    ),
    **{words.split()[0]: (words.replace(" ", " {out} ", 1), True, RESULTS) for words in ANALYSES},
    "label": (f"{LABEL} '(a + b) * c as extra, position % 2 as odd'", True, RESULTS),
    "rescore": ("rescore {out} --run first --against swapped_answer", True, RESULTS),
    "export": (f"{EXPORT} 'a > 2'", True, "nothing"),
    "pull": ("pull me/acts --out {out}", False, "runs/*/[!.]*/*/*/c.*"),
    "push": (PUSH, True, "nothing"),
    "precedence": ("study precedence --model {model} --out {out} --sample 120", False, RESULTS),
    "regression": (f"study regression --out {{out}} {ONE_TOY}", False, RESULTS),
    "train": ("train --out {out} --depths 1 --widths 2,4,8 --steps 300", False, "*/toy.json"),
}
HEADS = "extract --model {model} --out {out} --run heads --sample 40 --sites resid_pre,resid_mid,resid_post,z,pattern"
BASE = (FIRST, f"{LABEL} 'a - b as extra'", PROBE)
FAILURES = ("wrong numbers", "lost work", "tracebacks")


@dataclass
class Reference:
    """What a command does when nothing goes wrong."""

    seconds: float
    before: Readings
    after: Readings
    files: dict[str, str]


@dataclass
class Trials:
    folder: Path
    rng: random.Random
    disk: Path | None = None
    """A small file system to fill. Without one, a limit on file size makes every write fail."""
    counts: Counter[str] = field(default_factory=Counter)
    references: dict[str, Reference] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.hub, self.model = Hub(), models.save(self.folder / "llama")
        self.base, self.out = self.folder / "base", self.folder / "out"
        (self.folder / "texts.txt").write_text(
            "\n".join(" ".join(map(str, range(n, 2 * n))) for n in range(1, 30))
        )
        autoencoders.saelens(self.folder / "sae")
        self.hub.limits = dict.fromkeys(self.hub.limits, 10**9)
        for words in (*BASE, PUSH, f"{EXPORT} 'a < 8'"):
            self.complete(words, self.base)
        self.published = deepcopy((self.hub.repos, self.hub.blobs))

    def start(self, words: str, out: Path) -> Command:
        probe = next((each.name for each in self.base.glob("analyses/probe-*")), None)
        names = {"model": self.model, "out": out, "texts": self.folder / "texts.txt", "probe": probe}
        names["sae"] = self.folder / "sae"
        return Command([word.format(**names) for word in shlex.split(words)], self.hub.url)

    def complete(self, words: str, out: Path) -> None:
        if (command := self.start(words, out)).wait():
            self.note("lost work", f"{words} cannot be completed: {command.errors}")

    def note(self, failure: str, detail: str) -> None:
        self.counts[failure] += 1
        print(f"{failure}: {detail}", flush=True)

    def fresh(self, out: Path, name: str) -> None:
        """What a scenario starts from."""
        words, from_store, _ = SCENARIOS[name]
        self.hub.repos, self.hub.blobs = deepcopy(self.published)
        for folder in (out, f"{out}-toys"):
            shutil.rmtree(folder, ignore_errors=True)
        if from_store:
            shutil.copytree(self.base, out)
        if "--run heads" in words:
            self.complete(HEADS, out)
        if name == "push":
            for more in (SCENARIOS["extract"][0], SCENARIOS["label"][0]):
                self.complete(more, out)

    def made(self, name: str, out: Path) -> Path:
        """What a scenario writes: `out`, or for `push`, the published store as anyone would now pull it."""
        if name != "push":
            return out
        shutil.rmtree(pulled := self.folder / "pulled", ignore_errors=True)
        self.complete(SCENARIOS["pull"][0], pulled)
        return pulled

    def read(self, out: Path) -> Readings:
        found = read_everything(out)
        self.counts["answers compared"] += len(found.answers)
        self.counts["clear refusals"] += len(found.refused) * out.exists()
        for trace in found.tracebacks:
            self.note("tracebacks", trace)
        return found

    def reference(self, name: str) -> Reference:
        if name not in self.references:
            self.fresh(self.out, name)
            before = read_everything(self.made(name, self.out))
            if (command := self.start(SCENARIOS[name][0], self.out)).wait():
                raise RuntimeError(command.errors)
            made = self.made(name, self.out)
            self.references[name] = Reference(command.seconds, before, read_everything(made), contents(made))
        return self.references[name]

    def judge(self, name: str, found: Readings, settled: bool) -> None:
        """All that is read must be as before the command or as after it. Once it has ended, none may be gone."""
        before, after = self.references[name].before.answers, self.references[name].after.answers
        for question, answer in found.answers.items():
            if not answer <= before.get(question, set()) | after.get(question, set()):
                self.note("wrong numbers", f"{name}: {question}")
        for question in before if settled else ():
            answer = found.answers.get(question, set())
            if not (before[question] <= answer or after.get(question, set()) == answer):
                self.note("lost work", f"{name}: {question}")

    def interrupt(self, name: str, fault: Callable[[Command], object], out: Path) -> bool:
        """Apply a fault at a random moment, then resume. False if the command ended unharmed."""
        (words, _, pattern), reference = SCENARIOS[name], self.reference(name)
        self.fresh(out, name)
        command = self.start(words, out)
        time.sleep(self.rng.uniform(0, reference.seconds))
        fault(command)
        status = command.wait()
        (out.parent / "ballast").unlink(missing_ok=True)
        if "Traceback" in command.errors:
            self.note("tracebacks", command.errors)
        self.judge(name, found := self.read(self.made(name, out)), settled=True)
        finished = {path: path.stat().st_mtime_ns for path in out.glob(pattern)}
        self.counts["finished pieces kept"] += len(finished) * bool(status)
        # Once the new run is whole, --overwrite would replace it again.
        self.complete(
            words.replace(" --overwrite", "") if name == "overwrite" and found == reference.after else words,
            out,
        )
        for path, written in finished.items():
            if not path.exists() or path.stat().st_mtime_ns != written:
                self.note("lost work", f"{name} did {path} again")
        if differing := set(reference.files.items()) - set(contents(self.made(name, out)).items()):
            self.note("wrong numbers", f"{name}, once resumed, differs in {min(differing)[0]}")
        if name == "export" and (left := list(out.glob("exports/.partial*"))):
            self.note("lost work", f"{left[0]} was left behind")
        return bool(status)

    def kill(self, name: str) -> None:
        def fault(command: Command) -> None:
            with suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)

        while not self.interrupt(name, fault, self.out):
            pass
        self.counts["kills"] += 1

    def fill_disk(self, name: str) -> None:
        def fault(command: Command) -> None:
            with suppress(OSError, psutil.NoSuchProcess):
                if self.disk:
                    with (self.disk / "ballast").open("wb", buffering=0) as ballast:
                        while ballast.write(bytes(2**16)):
                            pass
                for process in (own := psutil.Process(command.pid), *own.children()):
                    process.rlimit(resource.RLIMIT_FSIZE, (0, 0))

        stopped = self.interrupt(name, fault, (self.disk or self.folder) / "out")
        self.counts.update({"full disks": 1, "full disks that stopped the command": stopped})

    def read_during(self, name: str) -> None:
        self.reference(name)
        self.fresh(self.out, name)
        command = self.start(SCENARIOS[name][0], self.out)
        while True:
            self.judge(name, self.read(self.made(name, self.out)), settled=False)
            if not command.running():
                break
        self.counts["commands with a reader"] += 1
        if command.wait() or self.read(self.made(name, self.out)) != self.references[name].after:
            self.note("lost work", f"a reader disturbed {name}: {command.errors}")

    def kinds_of_file(self) -> dict[str, list[Path]]:
        kinds: dict[str, list[Path]] = {}
        for path in sorted(path.relative_to(self.base) for path in self.base.rglob("*") if path.is_file()):
            if not {".locks", "exports"} & set(path.parts):
                kinds.setdefault(re.sub(r"resid_\w+|[0-9a-f]{32}|\d+", "*", str(path)), []).append(path)
        return kinds

    def damage(self, file: Path, how: str) -> None:
        """Every read must give the very same answer or a clear error, and the same commands must repair it."""
        whole = read_everything(self.base)
        self.fresh(self.out, "probe")
        data = bytearray((self.out / file).read_bytes())
        place = self.rng.randrange(len(data))
        data[place] ^= 1 << self.rng.randrange(8)
        (self.out / file).write_bytes(data[:place] if how == "truncate" else data)
        if how == "delete":
            (self.out / file).unlink()
        for question, answer in self.read(self.out).answers.items():
            if answer != whole.answers.get(question):
                self.note("wrong numbers", f"{question}, after a {how} of {file}")
        for words in BASE:
            self.complete(words, self.out)
        if self.read(self.out) != whole:
            self.note("lost work", f"a {how} of {file} is not repaired")
        self.counts["damaged files"] += 1


def run(
    kills: int,
    fills: int,
    readers: int,
    damages: int | None,
    names: list[str],
    seed: int = 0,
    disk: Path | None = None,
) -> Counter[str]:
    """`damages` is how many pairs of a kind of file and a way to harm it to try; by default all."""
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(Path(folder), rng := random.Random(seed), disk)
        for count, fault in ((kills, trials.kill), (fills, trials.fill_disk), (readers, trials.read_during)):
            for trial in range(count):
                fault(names[trial % len(names)])
        pairs = [
            (rng.choice(paths), how)
            for paths in trials.kinds_of_file().values()
            for how in ("delete", "truncate", "flip")
        ]
        for pair in pairs if damages is None else rng.sample(pairs, damages):
            trials.damage(*pair)
        trials.hub.shutdown()
    return trials.counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=4 * len(SCENARIOS))
    parser.add_argument("--fills", type=int, default=len(SCENARIOS))
    parser.add_argument("--readers", type=int, default=len(SCENARIOS))
    parser.add_argument("--damages", type=int)
    parser.add_argument("--only", dest="names", nargs="+", default=list(SCENARIOS), choices=SCENARIOS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--disk", type=Path, help="an empty file system of about 20 MB, which gets filled")
    counts = run(**vars(parser.parse_args()))
    for name in dict.fromkeys([*counts, *FAILURES]):
        print(f"{name}: {counts[name]:,}")
    sys.exit(any(counts[name] for name in FAILURES))
