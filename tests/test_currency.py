"""Whatever a user changes, in any order, what the catalog and the report serve is what a new computation gives."""

import random
import re
import shutil
from functools import partial

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from midstream.analyze import (
    attention,
    attribute,
    compare,
    features,
    lens,
    pca,
    probe,
    transfer,
    tune_lens,
    umap,
)
from midstream.extract import extract, load_model
from midstream.intervene import (
    ablate,
    align,
    apply_probe,
    circuit,
    direction,
    erase,
    jacobian_lens,
    patch,
    steer,
    swap,
)
from midstream.schemas import InputError
from midstream.store import open_store
from midstream.studies import evidence, report
from midstream.studies.reports.commands import result_kinds
from support import models
from support.autoencoders import ANY_FIT, saelens

pytestmark = pytest.mark.slow
STUDIES = {"regression", "order_heads"}
COUNT, ONE = 72, dict(layers=1, sites="resid_post")
PROMPTS = pl.DataFrame(
    [(f"{a} + {b} = ", a, b, (a + b) % 10) for a in range(1, 10) for b in range(1, 9)],
    ["prompt", "a", "b", "answer"],
    orient="row",
)


class Session:
    """A store, with what its labels should be."""

    def __init__(self, folder, seed):
        self.folder, self.path, self.rng = folder, folder / "s", random.Random(seed)
        self.models = [load_model(models.save(folder / f"m{n}", seed=n)) for n in range(2)]
        self.model, self.asked, self.history = {}, {}, {"one": [], "two": []}
        for name in self.history:
            self.overwrite(name)
            self.label(name, "x"), self.label(name, "g"), self.label(name, "high")
        self.edit_file()
        self.sae = saelens(folder / "sae")
        self.source = probe(self.run("one"), target="x", group="g", **ONE).id

    def run(self, name, results=None):
        return open_store(self.path, results=results).run(name)

    def overwrite(self, name):
        self.model[name] = self.models[self.model.get(name) is self.models[0]]
        options = dict(
            mark=["op1=/[+]/", "op2=/=/"],
            answer_column="answer",
            sites="resid_pre,resid_mid,resid_post,z,pattern",
        )
        extract(self.model[name], prompts=PROMPTS, out=self.path, run=name, overwrite=True, **options)

    def label(self, name, label):
        values = [self.rng.randrange(12 if label == "g" else 5) for _ in range(COUNT)]
        if label == "high":
            limit = self.rng.choice([each for each in range(3) if each != self.limit(name)])
            self.run(name).add_labels(sql=f"x > {limit} as high")
            values = limit, self.truth(name)["x"]
        else:
            self.run(name).add_labels({"example_id": range(COUNT), label: values})
        self.history[name].append((label, values))

    def limit(self, name):
        return dict(self.history[name]).get("high", [None])[0]

    def undo(self, name):
        if len(self.history[name]) > 3:
            shutil.rmtree(self.run(name).additions.records[-1].folder.path())
            self.history[name].pop()

    def edit_file(self):
        np.save(self.folder / "direction.npy", [self.rng.gauss(0, 1) for _ in range(32)])

    def truth(self, name):
        labels = dict(self.history[name])
        limit, made_from = labels.pop("high", (None, None))
        return labels | ({"high": [x > limit for x in made_from]} if made_from == labels.get("x", ()) else {})

    def questions(self, run, other, **options):
        """Between them they read labels in every way: by name, in SQL, in another run, and through a result."""
        live, few = options | {"model": self.model["one"]}, dict(sample=4, controls=1)
        pair, some = dict(source=0, target=30, at="last"), "x > 1"
        theirs = "example_id in (select example_id from examples where run = 'two' and x > 1)"
        used = dict(probe=self.source, other_model=True)
        return {
            "probe": lambda: probe(run, target="high", **ONE, **options),
            "probe of an expression": lambda: probe(run, target="x + a", group="g", **ONE, **options),
            "probe by another run": lambda: probe(run, target="a", where=theirs, **ONE, **options),
            "transfer": lambda: transfer([run, other], target="x", **ONE, **options),
            "pca": lambda: pca(run, color="x", fit_run="two", fit_where=some, **ONE, **options),
            "umap": lambda: umap(run, color="high", where="example_id < 14", **ONE, **options),
            "lens": lambda: lens(run, target="x", group="g", **ONE, **options),
            "tuned": lambda: tune_lens(run, where=some, steps=1, **ONE, **options),
            "attribute": lambda: attribute(run, target="x", layers=1, **options),
            "attention": lambda: attention(run, where=some, layers=1, **options),
            "features": lambda: features(run, sae=self.sae, where=some, **ANY_FIT, **options),
            "ranking": lambda: features(run, sae=self.sae, target="x", **ANY_FIT, **options),
            "compare": lambda: compare([run, other], where=some, **ONE, **options),
            "jacobian": lambda: jacobian_lens(run, where=some, sample=1, layers=1, **live),
            "applied": lambda: apply_probe(other, **used, **options),
            "monitor": lambda: apply_probe(run, prompt="1 + 2", **used, **live),
            "direction": lambda: direction(run, target="high", layers=1, **options),
            "steer by file": lambda: steer(
                run, layer=1, direction=self.folder / "direction.npy", **few, **live
            ),
            "steer by label": lambda: steer(run, layer=1, direction="high", **few, **live),
            "steer text": lambda: steer(run, layer=1, max_new_tokens=2, sample=2, where=some, **used, **live),
            "erase": lambda: erase(run, target="x", layers=1, **few, **live),
            "ablate": lambda: ablate(run, heads="1.0", answer="x", **few, **live),
            "circuit": lambda: circuit(
                run, answer="x", sample=8, edges=9, steps=0, method="eap", controls=0, **live
            ),
            "patch": lambda: patch(run, answer="x", against="b", layers=1, **pair, **live),
            "swap": lambda: swap(run, target="x", layer=1, sample=1, points=2, controls=1, **live),
            "align": lambda: align(run, target="a", where="g > 0", layers=1, sample=10, steps=2, **live),
            "evidence": lambda: evidence(run, target="a", group="g", at="last", layers=1, sample=10, **live),
        }

    def ask(self, question):
        try:
            result = self.questions(self.run("one"), self.run("two"))[question]()
        except InputError:  # such as for a label that is withdrawn
            return
        self.asked[result.id] = question
        self.check([result.id])

    def served(self):
        return set(open_store(self.path).sql("select analysis_id from analyses")["analysis_id"])

    def check(self, ids):
        store = open_store(self.path)
        for name in self.history:
            found = store.sql(f"from examples where run = '{name}' order by example_id")
            held = {each: found[each].to_list() for each in ("x", "g", "high") if each in found.columns}
            assert {each: own for each, own in held.items() if own[0] is not None} == self.truth(name)
        for id in ids:
            shutil.rmtree(fresh := self.folder / "fresh", ignore_errors=True)
            runs = self.run("one", fresh), self.run("two", fresh)
            expected = self.questions(*runs, recompute=True)[self.asked[id]]()
            for table in expected.tables:
                served = store.sql(f"from {table} where analysis_id = '{id}'").select(expected[table].columns)
                wanted = expected[table].drop("analysis_id")
                assert_frame_equal(served.drop("analysis_id"), wanted, check_dtypes=False, abs_tol=1e-5)


@pytest.mark.parametrize("seed", [0])
def test_what_is_served_equals_a_fresh_computation(seed, tmp_path):
    session = Session(tmp_path, seed)
    rng, questions = session.rng, list(session.questions(None, None))
    for question in questions:
        session.ask(question)
    assert set(session.asked.values()) == set(questions)
    assert {id.rpartition("-")[0] for id in session.asked} == result_kinds().keys() - STUDIES
    changes = [
        *(partial(session.label, *each) for each in (("one", "x"), ("one", "g"), ("two", "x"))),
        lambda: session.undo("one"),
        lambda: session.label("one", "high"),
        lambda: session.overwrite("two"),
        session.edit_file,
    ]
    for change in [*rng.sample(changes, len(changes)), lambda: session.overwrite("one")]:
        change()
        session.check(session.served() & session.asked.keys())
        for question in rng.sample(questions, 2):
            session.ask(question)
    page = report(session.path, out=tmp_path / "r.html").read_text()
    shown = set(re.findall(r"[a-z_]+-[0-9a-f]{12}", page)) & session.asked.keys()
    assert shown and shown <= session.served()
