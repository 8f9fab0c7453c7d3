import hashlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import boto3
import huggingface_hub
import numpy as np
import polars as pl
import pytest
import yaml
from botocore.exceptions import ClientError
from moto.s3.models import FakeKey
from moto.server import ThreadedMotoServer

from midstream.analyze import apply_probe, features, lens, pca, probe
from midstream.extract import extract
from midstream.schemas import DamageError, InputError, MidstreamError, StoreError
from midstream.store import info, open_store, pull, push, verify
from midstream.store.remote import push as pushing
from midstream.store.remote import removal
from midstream.store.remote.card_header import split_card, write_header
from midstream.store.remote.hub import HubRemote
from midstream.store.remote.refusals import Refusal
from midstream.store.remote.s3 import S3Remote
from midstream.system.atomic import write_sealed
from support import models
from support.autoencoders import ANY_FIT, saelens
from support.files import contents, damage
from support.hub import ATTRIBUTES, LFS, TOKEN, Hub

pytestmark = pytest.mark.slow
URL = "hf://datasets/me/acts"
SHARED = "HF_HUB_DISABLE_SHARED_BLOBS"
"""A client that has this setting keeps Xet's files outside the repo's folder."""
QUICK = dict(target="intermediate", layers=1, sites="resid_mid")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server, real = Hub(), huggingface_hub.HfApi
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: real(endpoint=server.url))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(time, "sleep", server.sleep)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("MIDSTREAM_CACHE", str(tmp_path / "cache"))
    yield server
    server.shutdown()


def values(store, layer=1):
    return open_store(store).run("llama-arithmetic").activations("mlp_out", layer).values


@pytest.mark.thorough
def test_a_real_store_gives_the_same_scores_local_remote_and_pulled(tmp_path, request):
    local = extract(models.SMOL, out=tmp_path / "s", sample=100, layers="9-10", predict=False)
    request.getfixturevalue("hub")
    push(local, "me/acts")
    stores = local, open_store(URL), pull("me/acts", out=tmp_path / "copy")
    one, two, three = (probe(each.run(), target="intermediate").table for each in stores)
    assert one.equals(two) and one.equals(three) and one["score"].max() > 0.1


def test_labels_added_later_are_published_and_can_be_added_to_a_remote_store(hub, store, tmp_path):
    run, options = open_store(store).run(), QUICK | {"target": "x"}
    expected = [probe(run, **QUICK | {"target": name}).table["score"] for name in "ab"]
    run.add_labels(sql="c as x")
    stale = probe(run, **options)
    push(store, "me/acts")
    run.add_labels(sql="a as x")
    push(store, "me/acts")
    for copy in (open_store(URL), pull("me/acts", out=tmp_path / "copy")):
        assert stale.id not in copy.sql("select analysis_id from analyses").to_series()
        assert probe(copy.run(), **options).table["score"].equals(expected[0])
    open_store(URL).run().add_labels(run.examples.select("example_id", x="b"))
    assert probe(open_store(URL).run(), **options).table["score"].equals(expected[1])


def test_a_result_is_computed_again_once_more_layers_are_pulled(hub, store, tmp_path):
    saved = probe(open_store(store).run(), target="a", sites="resid_post").id
    push(store, "me/acts")
    for layers, expected in (("0", [0]), ("2", [0, 2])):
        run = pull("me/acts", out=tmp_path / "copy", layers=layers).run()
        assert apply_probe(run, probe=saved).table["layer"].to_list() == expected


def test_runs_whose_names_differ_only_in_case_are_kept_apart(hub, llama, tmp_path):
    one, other = (
        extract(llama, prompts=["a"], run=name, out=tmp_path / str(n)) for n, name in enumerate("aA")
    )
    push(one, "me/acts")
    for merge in (lambda: push(other, "me/acts"), lambda: pull("me/acts", out=tmp_path / "1")):
        with pytest.raises(StoreError, match="letter case"):
            merge()


def test_only_the_stores_own_files_go_up_and_only_what_changed(hub, store, llama, cli):
    (store / "notes.txt").write_text("private")
    assert "resid_mid_1/c.0.0" in cli("push", store, "me/acts", "--dry-run").out and not hub.repos
    cli("push", store, "me/acts")
    repo = hub.repos["me/acts"]
    assert repo.private and hub.uploaded[-1] == "index.json"
    assert not [
        name
        for name in repo.files
        if any(word in name for word in ("readout", "notes", "local", "parts", "duckdb"))
    ]
    assert not [
        name
        for name, data in repo.files.items()
        if str(llama.parent.parent).encode() in data or TOKEN.encode() in data
    ]
    hub.uploaded.clear()
    assert not push(store, "me/acts")["sent"].any() and not hub.uploaded
    saved = probe(open_store(store).run(), **QUICK)
    push(store, "me/acts")
    assert not [name for name in hub.uploaded if name.startswith("runs/")]
    assert open_store(URL).sql("select score from probe_results").item() == saved.table["score"][0]


def test_a_private_push_to_a_public_repo_is_refused(hub, store):
    push(store, "me/acts", public=True)
    before = hub.repos["me/acts"].head
    with pytest.raises(StoreError, match="already public"):
        push(store, "me/acts", with_readout=True)
    assert hub.repos["me/acts"].head == before


def test_the_card_loads_in_datasets(hub, store, tmp_path):
    probe(open_store(store).run(), **QUICK)
    push(store, "me/acts", license="cc-by-4.0")
    hub.repos["me/acts"].files["README.md"] += b"My own words."
    push(store, "me/acts")
    card = hub.repos["me/acts"].files["README.md"].decode()
    assert card.endswith("My own words.") and card.count("## Layout") == 1
    assert "license: cc-by-4.0" in card and "| llama-arithmetic | llama |" in card
    code = "\n".join(block.partition("```")[0] for block in card.split("```python")[1:])
    code = f"import datasets; datasets.config.USE_PARQUET_EXPORT = False\n{code}\n"
    code += "print([len(load_dataset('me/acts', name, split='train')) for name in (None, 'runs', 'probe_results')])"
    own = dict(
        HF_ENDPOINT=hub.url,
        HF_HOME=str(tmp_path / "hf"),
        HF_HUB_DISABLE_XET="1",
        HF_UPDATE_DOWNLOAD_COUNTS="0",
    )
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | own, capture_output=True, text=True, timeout=200
    )
    assert done.stdout.strip() == "[300, 1, 1]", done.stderr


def test_a_half_pushed_store_is_never_taken_for_whole_and_resumes(hub, store, monkeypatch, tmp_path):
    monkeypatch.setattr(pushing, "FILES_AT_ONCE", 10)
    hub.fault = lambda method, path: len(hub.uploaded) >= 20 and 503
    with pytest.raises(StoreError, match="503.*resume"):
        push(store, "me/acts")
    hub.fault = lambda *_: None
    for read in (lambda: open_store(URL), lambda: pull("me/acts", out=tmp_path / "copy")):
        with pytest.raises(StoreError, match="push has not finished"):
            read()
    push(store, "me/acts")
    assert len(hub.uploaded) == len(set(hub.uploaded)) and np.array_equal(values(URL), values(store))


@pytest.mark.parametrize("fault", [429, 500, "drop"])
def test_passing_failures_are_waited_out(fault, hub, store, tmp_path):
    count = itertools.count()
    hub.fault = lambda *_: (n := next(count)) % 5 == 0 and n % 200 < 30 and fault
    push(store, "me/acts")
    count = itertools.count()
    assert np.array_equal(values(pull("me/acts", out=tmp_path / "copy")), values(store))


def test_no_access_is_explained(hub, store, monkeypatch):
    push(store, "me/acts")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    for attempt in (lambda: push(store, "me/acts"), lambda: open_store(URL)):
        with pytest.raises(StoreError, match="401.*hf auth login"):
            attempt()


def test_a_remote_store_fetches_only_what_is_read_and_only_once(hub, store, cli):
    push(store, "me/acts")
    hub.downloaded.clear()
    assert cli("sql", URL, "select count(*) from examples").out.split()[-1] == "300"
    assert [name.rpartition("/")[2] for name, _ in hub.downloaded] == ["index.json", "examples.parquet"]
    hub.downloaded.clear()
    probe(open_store(URL).run(), **QUICK)
    site, embeddings = (  # the baselines read some of the embeddings
        sum(path.stat().st_size for path in store.glob(f"runs/*/*/activations/{array}/c.*"))
        for array in ("resid_mid_1", "resid_pre_0")
    )
    assert sum(size for name, size in hub.downloaded if "/resid_mid_1/" in name) == site
    assert sum(size for name, size in hub.downloaded if "/tables/" not in name) <= 1.1 * (site + embeddings)
    hub.downloaded.clear()
    probe(open_store(URL).run(), seed=1, **QUICK)
    assert [name for name, _ in hub.downloaded] == ["index.json"] and open_store(URL).sql(
        "from analyses"
    ).height == 2


def test_a_partial_copy_knows_what_it_lacks_and_pulling_again_keeps_results(hub, store, tmp_path, llama, cli):
    push(store, "me/acts")
    copy = tmp_path / "copy"
    cli("pull", "me/acts", "--out", copy, "--layers", 1)
    assert verify(copy).height == 1 and open_store(copy).sql("from sites").height == 3
    with pytest.raises(InputError, match="layers 1 only.*layers=2"):
        values(copy, 2)
    mine = probe(open_store(copy).run(), **QUICK)
    with pytest.raises(StoreError, match="midstream restore"):
        lens(open_store(copy).run(), target="a")
    cli("restore", copy, "--model", llama)
    push(copy, "me/acts")  # a partial copy takes nothing away from the repo
    damage(next(copy.glob("runs/*/*/activations/resid_mid_1/c.0.0")), "flip")
    run = pull("me/acts", out=copy, layers=2).run()
    assert (
        run.layers == [1, 2]
        and np.array_equal(values(copy, 2), values(store, 2))
        and verify(copy).height == 2
    )
    assert run.store.sql("select analysis_id from analyses").item() == mine.id
    assert (
        lens(run, target="a")
        .table.drop("analysis_id")
        .equals(lens(open_store(store).run(), target="a", layers="1-2").table.drop("analysis_id"))
    )


def test_an_interrupted_pull_is_unfinished_and_resumes(hub, store, tmp_path):
    push(store, "me/acts", with_readout=True)
    hub.fault = lambda method, path: "resid_post_2/c" in path and 500
    with pytest.raises(StoreError, match="resume"):
        pull("me/acts", out=tmp_path / "copy")
    with pytest.raises(StoreError, match="unfinished"):
        values(tmp_path / "copy")
    hub.fault = lambda *_: None
    pull("me/acts", out=tmp_path / "copy")
    shards = [name for name, _ in hub.downloaded if "/c." in name]
    assert len(shards) == len(set(shards))
    assert contents(tmp_path / "copy") == {
        name: sum_ for name, sum_ in contents(store).items() if "/parts/" not in name
    }


def test_revisions_and_replaced_runs(hub, store, llama, tmp_path):
    push(store, "me/acts")
    first = hub.repos["me/acts"].head
    pull("me/acts", out=tmp_path / "copy")
    push(extract(llama, out=store, sample=20, overwrite=True), "me/acts")
    assert len({name.split("/")[2] for name in hub.repos["me/acts"].files if name.count("/") > 2}) == 1
    assert open_store(f"{URL}@{first}").run().examples.height == 300
    for revision, count in ((None, 20), (first, 300)):
        assert pull("me/acts", out=tmp_path / "copy", revision=revision).run().examples.height == count
    for _ in range(3):  # a later generation, but of another run
        other = extract(llama, out=tmp_path / "other", sample=5, overwrite=True)
    with pytest.raises(StoreError, match="another run named"):
        push(other, "me/acts")
    with pytest.raises(StoreError, match="run of its own"):
        pull("me/acts", out=tmp_path / "other")


def test_an_altered_download_is_refused(hub, store):
    push(store, "me/acts")
    files = hub.repos["me/acts"].files
    name = next(name for name in files if name.endswith("resid_mid_1/c.1.0"))
    files[name] = files[name][::-1]
    with pytest.raises(DamageError, match="resid_mid_1/c.1.0"):
        values(URL)


@pytest.mark.parametrize(
    "path", ["../../../../escaped", "/tmp/escaped", "local.json", "tables/..\\..\\x.parquet"]
)
@pytest.mark.parametrize("where", ["index", "manifest"])
def test_no_path_in_a_strangers_store_leads_outside(path, where, hub, store, tmp_path):
    def sealed(content):
        write_sealed(tmp_path / "sealed", {key: value for key, value in content.items() if key != "checksum"})
        return (tmp_path / "sealed").read_text()

    push(store, "me/acts")
    files = hub.repos["me/acts"].files
    index = json.loads(files["index.json"])
    if where == "index":
        index["records"][path] = "{}"
    else:
        name = next(name for name in index["records"] if name.endswith("manifest.json"))
        manifest = json.loads(index["records"][name])
        manifest["files"][path] = "0"
        index["records"][name] = sealed(manifest)
    files["index.json"] = sealed(index).encode()
    with pytest.raises(MidstreamError, match="not valid|not a plain path|no record"):
        pull("me/acts", out=tmp_path / "deep/copy")
    assert not list(tmp_path.rglob("escaped"))


def test_a_link_out_of_a_store_is_not_followed(store, tmp_path):
    (tmp_path / "outside").mkdir()
    (store / "analyses").symlink_to(tmp_path / "outside")
    with pytest.raises(StoreError, match="leads outside"):
        probe(open_store(store).run(), **QUICK)
    assert not list((tmp_path / "outside").iterdir())


@pytest.mark.parametrize("xet", [False, True])
def test_a_snapshot_in_the_hub_clients_cache_opens(xet, hub, store, tmp_path, monkeypatch):
    def transfer(incomplete_path, xet_file_data, **_):
        incomplete_path.write_bytes(hub.blobs[xet_file_data.file_hash])

    push(store, "me/acts", with_readout=True)
    hub.xet = xet
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", not xet)
    monkeypatch.setattr("huggingface_hub.file_download.xet_get", transfer)
    api, cache = huggingface_hub.HfApi(), tmp_path / "hf"
    folder = Path(api.snapshot_download("me/acts", repo_type="dataset", cache_dir=cache))
    shard = next(folder.glob("runs/*/*/activations/resid_mid_1/c.0.0"))
    assert shard.resolve().is_relative_to(cache / "blobs") == (
        xet and hasattr(huggingface_hub.constants, SHARED)
    )
    assert np.array_equal(values(folder), values(store)) and set(verify(folder)["status"]) == {"ok"}
    assert info(folder)["bytes"][0] == pytest.approx(info(store)["bytes"][0], rel=0.05)
    scores = [probe(open_store(each).run(), **QUICK).table["score"] for each in (folder, store)]
    assert scores[0].equals(scores[1])
    assert np.array_equal(values(pull("me/acts", out=tmp_path / "copy")), values(store))

    (cache / "token").write_text("not a blob")
    shard.unlink()
    shard.symlink_to(cache / "token")
    with pytest.raises(StoreError, match="leads outside"):
        values(folder)


@pytest.fixture
def s3(tmp_path, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = dict(
        AWS_ENDPOINT_URL="http://{}:{}".format(*server.get_host_and_port()), AWS_DEFAULT_REGION="us-east-1"
    )
    settings |= dict(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_EC2_METADATA_DISABLED="true")
    for name, value in (settings | {"MIDSTREAM_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    boto3.client("s3").create_bucket(Bucket=(bucket := uuid.uuid4().hex))
    yield f"s3://{bucket}"
    server.stop()


def test_s3(s3, store, tmp_path):
    url = f"{s3}/some/store.zarr"
    assert push(store, url)["sent"].all() and not push(store, url)["sent"].any()
    assert np.array_equal(values(url), values(store))
    assert np.array_equal(values(pull(url, out=tmp_path / "copy")), values(store))
    with pytest.raises(StoreError, match="holds other things"):
        push(store, f"{s3}/some")
    with pytest.raises(StoreError, match="S3 has no"):
        open_store(f"{s3}/none")


@pytest.mark.parametrize(("place", "late"), [("hub", False), ("hub", True), ("s3", True)])
def test_two_pushes_at_once_keep_each_others_runs(place, late, request, store, llama, tmp_path, monkeypatch):
    server = request.getfixturevalue(place)
    url, remote = (URL, HubRemote) if place == "hub" else (f"{server}/s", S3Remote)
    others, real = [extract(llama, out=tmp_path / "other", run="other", sample=5)], remote.send

    def send(self, files, *args, **kwargs):
        if others and ("index.json" in files) == late:
            push(others.pop(), url)
        return real(self, files, *args, **kwargs)

    monkeypatch.setattr(remote, "send", send)
    push(store, url)
    assert verify(pull(url, out=tmp_path / "copy"))["name"].to_list() == ["llama-arithmetic", "other"]


def intercept(monkeypatch, event, handler):
    """Have botocore call `handler` at this event, in each client of ours."""
    real = S3Remote.__init__

    def start(self, *args):
        real(self, *args)
        self.client.meta.events.register(event, handler)

    monkeypatch.setattr(S3Remote, "__init__", start)


def refusal(status, code=""):
    answer = {"ResponseMetadata": {"HTTPStatusCode": status}, "Error": {"Code": code, "Message": "No"}}
    return ClientError(answer, "PutObject")


def test_a_service_without_conditional_writes_takes_a_push(s3, store, monkeypatch):
    def refuse(params, **_):
        if {"IfMatch", "IfNoneMatch"} & set(params):
            raise refusal(501)

    intercept(monkeypatch, "provide-client-params.s3.PutObject", refuse)
    push(store, f"{s3}/s")
    assert np.array_equal(values(f"{s3}/s"), values(store))


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A store with a shard of 12 MB, and S3's limits made as small as it allows."""
    monkeypatch.setattr("midstream.store.remote.s3.IN_ONE_PIECE", 6 * 2**20)
    monkeypatch.setattr("midstream.store.remote.s3.PIECE", 5 * 2**20)
    model, out = models.build(hidden_size=512, num_hidden_layers=2), tmp_path / "large"
    options = dict(sample=1200, layers=1, sites="resid_mid", part_rows=8192, codec="none", predict=False)
    extract(model, tokenizer=models.tokenizer(), out=out, **options)
    return out


def test_a_shard_too_large_for_one_request_goes_up_in_pieces_with_no_new_checksums(s3, large, monkeypatch):
    def strict(request, **_):
        if int(request.headers.get("Content-Length", 0)) > 6 * 2**20:
            raise refusal(400, "EntityTooLarge")
        if any("checksum" in name.lower() or "trailer" in name.lower() for name in request.headers):
            raise refusal(400, "InvalidArgument")
        pieces.append("partNumber" in request.url)

    pieces, url = [], f"{s3}/s"
    intercept(monkeypatch, "before-send.s3", strict)
    assert push(large, url)["sent"].all() and sum(pieces) == 3
    assert not push(large, url)["sent"].any()
    assert np.array_equal(
        *(open_store(each).run().activations("resid_mid", 1).values for each in (url, large))
    )


@pytest.mark.parametrize("operation", ["PutObject", "UploadPart"])
def test_only_a_refusal_of_access_blames_the_credentials(operation, s3, large, monkeypatch):
    def refuse(**_):
        raise refusal(status, code)

    intercept(monkeypatch, f"before-send.s3.{operation}", refuse)
    for status, code in ((400, "EntityTooLarge"), (403, "AccessDenied"), (400, "ExpiredToken")):  # noqa: B007
        with pytest.raises(StoreError, match=code) as raised:
            push(large, f"{s3}/s")
        assert ("credentials" in str(raised.value)) == (code != "EntityTooLarge")


def test_aws_itself_is_sent_its_checksums(s3, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # no request is made
    assert S3Remote("bucket", "").client.meta.config.request_checksum_calculation == "when_supported"


@pytest.mark.parametrize("place", ["hub", "s3"])
def test_a_few_rows_of_a_large_shard_are_fetched_alone_and_checked(place, request, tmp_path, monkeypatch):
    model, server = models.build(hidden_size=1024, num_hidden_layers=1), request.getfixturevalue(place)
    url, kind = (URL, HubRemote) if place == "hub" else (f"{server}/s", S3Remote)
    local = extract(
        model, tokenizer=models.tokenizer(), out=tmp_path / "s", sample=250, sites="resid_post", predict=False
    )
    push(local, url)
    where, real, sizes = f"example_id = {local.run().examples['example_id'][9]}", kind.read, []
    monkeypatch.setattr(
        kind, "read", lambda self, name, start, size: sizes.append(size) or real(self, name, start, size)
    )
    found, expected = (
        each.run().activations("resid_post", 0, at="last", where=where) for each in (open_store(url), local)
    )
    assert np.array_equal(found.values, expected.values) and not list((tmp_path / "cache").rglob("c.*"))
    assert 0 < sum(sizes) < next(tmp_path.glob("s/runs/*/*/*/*/c.0.0")).stat().st_size / 10
    monkeypatch.setattr(
        kind, "read", lambda self, name, start, size: real(self, name, max(start - (size > 9000), 0), size)
    )
    with pytest.raises(DamageError):
        open_store(url).run().activations("resid_post", 0, at="last", where=where)


def test_a_model_with_another_config_does_not_overwrite_a_published_run(hub, store, tmp_path):
    push(store, "me/acts")
    before = hub.repos["me/acts"].head
    other = extract(
        models.save(tmp_path / "llama", rms_norm_eps=0.1), out=tmp_path / "s", sample=300, part_rows=512
    )
    with pytest.raises(StoreError, match="already has another run"):
        push(other, "me/acts")
    assert hub.repos["me/acts"].head == before


def test_a_readout_goes_up_once_and_leaves_with_the_last_run_that_has_it(hub, store, llama, tmp_path):
    def readouts():
        return [name for name in hub.repos["me/acts"].files if name.startswith("readouts/")]

    push(extract(llama, out=store, run="second", sample=5), "me/acts", with_readout=True)
    assert len(readouts()) == 1 and pull("me/acts", out=tmp_path / "copy").run("second").readout.n_tokens
    for name, left in (("second", 1), ("llama-arithmetic", 0)):
        push(extract(llama, out=store, run=name, sample=6, overwrite=True), "me/acts")
        assert len(readouts()) == left


def test_a_store_of_format_1_is_pushed_and_pulled_as_one(hub, tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1.zarr", tmp_path / "old")
    push(old, "me/acts", with_readout=True)
    assert json.loads(hub.repos["me/acts"].files["index.json"])["format"] == 1
    pull("me/acts", out=tmp_path / "copy")
    assert contents(tmp_path / "copy") == {
        name: sum_ for name, sum_ in contents(old).items() if "/parts/" not in name
    }
    remote, local = (open_store(each).run("language").activations("mlp_out", 0).values for each in (URL, old))
    assert np.array_equal(remote, local)

    # In format 1, a model with another config gave the same id.
    (path,) = old.glob("runs/language/*/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["model"]["config"]["rms_norm_eps"] = 0.1
    write_sealed(path, {name: value for name, value in manifest.items() if name != "checksum"})
    for move in (lambda: push(old, "me/acts"), lambda: pull("me/acts", out=old)):
        with pytest.raises(StoreError, match="another rms_norm_eps"):
            move()


@pytest.fixture(scope="module")
def versions(llama, tmp_path_factory):
    """Two stores of a few files, to be read only. The run of the second replaces that of the first."""
    folder, options = tmp_path_factory.mktemp("versions"), dict(layers=1, sites="mlp_out", predict=False)
    extract(llama, out=folder / "old", sample=5, **options)
    extract(llama, out=shutil.copytree(folder / "old", folder / "new"), sample=6, overwrite=True, **options)
    return folder / "old", folder / "new"


@pytest.fixture
def small(versions):
    return versions[0]


def test_pulls_and_ranged_reads_wait_out_a_rate_window_and_say_so(hub, small, tmp_path, capsys):
    push(small, "me/acts")
    hub.limits["resolvers"], hub.now, hub.used["resolvers", 1] = 16, 300, 16
    assert np.array_equal(values(pull("me/acts", out=tmp_path / "copy")), values(small))
    assert hub.now > 900 and "Waiting 0:05:01 for the Hub's rate limit" in capsys.readouterr().err
    hub.now, hub.used["resolvers", 100] = 30_100, 16
    assert HubRemote("me/acts", None).read("README.md", 4, 7) == b"license"
    assert hub.now == 30_301 and "Waiting 0:03:21" in capsys.readouterr().err


def test_an_interrupted_pull_does_not_sit_out_the_window(hub, small, tmp_path, monkeypatch):
    def sleep(seconds):
        hub.sleep(seconds)
        waiting.set()
        threading.Event().wait(0.002)

    def download(self, name, path):
        if name.endswith("examples.parquet") and waiting.wait(10):
            raise KeyboardInterrupt
        real(self, name, path)

    push(small, "me/acts")
    waiting, real = threading.Event(), HubRemote.download
    hub.fault = lambda method, path: path.endswith("tokens.parquet") and 429
    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(HubRemote, "download", download)
    with pytest.raises(KeyboardInterrupt):
        pull("me/acts", out=tmp_path / "copy")
    assert 0 < hub.now < 3600


def test_the_limit_on_commits_is_foretold_and_waited_out_but_not_for_ever(hub, small, monkeypatch, capsys):
    monkeypatch.setattr(pushing, "COMMITS_AN_HOUR", 1)
    hub.limits["commits"] = 0
    with pytest.raises(StoreError, match=r"429.*repository commits \(0 per hour\).*resume"):
        push(small, "me/acts")
    hub.limits["commits"], hub.now = 2, 36_000 + 1800
    capsys.readouterr()
    push(small, "me/acts")
    said = capsys.readouterr().err
    assert "about 1 an hour" in said and said.count("Waiting") == 1 and "Waiting 0:31:01" in said
    assert np.array_equal(values(URL), values(small))


def test_a_refusal_that_is_only_text_keeps_its_reason():
    refusal = Refusal.of(ValueError("LFS batch API returned errors:\nOID 1: `Too large"))
    assert "OID 1: `Too large" in str(refusal.explain(URL, None))
    assert Refusal.of(RuntimeError("HTTP status client error (429 Too Many Requests)")).status == 429


def test_a_bad_licence_and_a_full_quota_are_told_in_the_hubs_words(hub, small):
    with pytest.raises(InputError, match="must be one of.*cc-by-4.0.*license="):
        push(small, "me/acts", license="cc-by-4")
    assert not hub.blobs and not hub.uploaded
    hub.private_bytes = 100
    with pytest.raises(StoreError, match="403: Private repository storage limit reached") as caught:
        push(small, "me/acts")
    assert "login" not in str(caught.value)
    hub.attributes_bytes, hub.private_bytes = 10, 1e9
    with pytest.raises(StoreError, match="400.*Offending files: - .gitattributes"):
        push(small, "me/acts")


OWN_YAML = """license: [mit, apache-2.0]
language: no
version: 1.10
tags: [mine]
extra_gated_prompt: |
  Не для продажи.
  ---
  Agree first.
extra_gated_fields: {Company: text, Yes: checkbox}
configs:
- {config_name: notes, data_files: notes.csv, default: true}
"""


def test_the_cards_own_yaml_survives_even_if_written_during_the_push(hub, versions, monkeypatch):
    def send(self, files, **options):
        if edits:
            repo.commits["e" * 40] = repo.files | {"README.md": edits.pop()}
        real(self, files, **options)

    push(versions[0], "me/acts")
    repo, real = hub.repos["me/acts"], HubRemote.send
    edits = [f"---\n{OWN_YAML}---\nMy words.".replace("\n", "\r\n").encode("utf-8-sig")]
    monkeypatch.setattr(HubRemote, "send", send)
    push(versions[1], "me/acts")
    _, front, text = ("\n" + repo.files["README.md"].decode()).split("\n---\n")
    found, own = (yaml.load(each, yaml.BaseLoader) for each in (front, OWN_YAML))  # every value as spelt
    assert found.pop("tags")[:2] == [*own.pop("tags"), "midstream"] and text.endswith("My words.")
    *ours, notes = found.pop("configs")
    assert [notes] == own.pop("configs") and found == own and ours
    assert all(each["data_files"][0]["path"] in repo.files and "default" not in each for each in ours)


def test_a_header_drops_only_the_configs_that_it_made():
    old, new = (f"runs/a/{run}/tables/examples.parquet" for run in ("1-a", "2-b"))
    first, _ = write_header("", "mit", {"examples": old})
    assert write_header(f"# why\n{first}", None, {"examples": old}) == (f"# why\n{first}", "mit")
    first += f"- {{config_name: prompts, data_files: [{{split: train, path: {old}}}]}}\n"
    second = yaml.safe_load(write_header(first, "other", {"a.examples": new})[0])
    assert [each["config_name"] for each in second["configs"]] == ["a.examples", "prompts"]
    assert second["license"] == "other" and second["configs"][0]["default"]
    assert split_card("---\n---\nText\n---\n") == ("", "Text\n---\n")
    for broken in ("a: [", "just words"):
        with pytest.raises(StoreError, match="would lose it"):
            write_header(broken, None, {"examples": new})


def test_gitattributes_has_patterns_before_any_shard_and_keeps_the_users_lines(hub, versions):
    push(versions[0], "me/acts")
    repo, pattern = hub.repos["me/acts"], f"runs/**/c.*{LFS}".encode()
    assert {files[".gitattributes"] for files in repo.commits.values()} == {ATTRIBUTES, pattern + ATTRIBUTES}
    own = f"# mine\nruns/notes.bin{LFS}*.txt text".encode()
    grown = "".join(f"runs/a/1-f/activations/mlp_out_1/c.{part}.0{LFS}" for part in range(50)).encode()
    repo.files[".gitattributes"] = ATTRIBUTES + grown + own  # as in a repo that was pushed without patterns
    hub.attributes_bytes = len(repo.files[".gitattributes"])
    push(versions[1], "me/acts")
    assert repo.files[".gitattributes"] == pattern + ATTRIBUTES + own


def test_commits_stay_small_and_the_next_push_finishes_a_removal(hub, versions, monkeypatch):
    old, new = versions
    for module in (pushing, removal):
        assert hub.max_operations >= module.FILES_AT_ONCE
        monkeypatch.setattr(module, "FILES_AT_ONCE", 5)
    hub.max_operations = 5
    push(old, "me/acts", with_readout=True)
    repo, real = hub.repos["me/acts"], HubRemote.delete
    before, prefix = dict(repo.files), open_store(old).run().folder.prefix
    repo.files["runs/under-way/1-f/shards.json"] = b"of someone else's push"

    def delete(self, *args):
        version = real(self, *args)
        hub.fault = lambda *_: 503
        return version

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="resume"):
        patch.setattr(HubRemote, "delete", delete)
        push(new, "me/acts")
    hub.fault = lambda *_: None
    left = [name for name in repo.files if name.startswith(prefix)]
    assert left and f"{prefix}manifest.json" not in left and np.array_equal(values(URL), values(new))
    again = push(new, "me/acts")
    assert not again["sent"].any()
    assert set(repo.files) == {*again["path"], ".gitattributes", "runs/under-way/1-f/shards.json"}
    for files in repo.commits.values():  # whichever index a reader finds, all its files are there
        if "index.json" in files:
            assert set(before if files["index.json"] == before["index.json"] else again["path"]) <= set(files)


def test_a_removal_and_a_push_that_needs_the_same_readout_lose_nothing(hub, versions, monkeypatch):
    old, new = versions
    push(old, "me/acts", with_readout=True)
    with monkeypatch.context() as patch:
        patch.setattr(pushing, "finish_removal", lambda repo: None)
        push(new, "me/acts")
    repo, pending = hub.repos["me/acts"], dict(hub.repos["me/acts"].files)
    for method, first, second in (
        ("delete", lambda: removal.finish_removal(URL), lambda: push(new, URL, with_readout=True)),
        ("begin", lambda: push(new, URL, with_readout=True), lambda: removal.finish_removal(URL)),
    ):
        repo.commits[hashlib.sha1(method.encode()).hexdigest()] = dict(pending)

        def overtaken(self, *args, others=[second], real=getattr(HubRemote, method)):  # noqa: B006, B008
            if others:
                others.pop()()
            return real(self, *args)

        with monkeypatch.context() as patch:
            patch.setattr(HubRemote, method, overtaken)
            first()
        assert [name for name in repo.files if name.startswith("readouts/")]
        assert "removing.json" not in repo.files


def test_s3_resumes_under_kms_ignores_folder_markers_and_removes_a_replaced_run(s3, versions, monkeypatch):
    def keys():
        return {each["Key"] for each in client.list_objects_v2(Bucket=bucket)["Contents"]}

    opaque = property(lambda key: f'"{hashlib.md5(b"kms" + key.value).hexdigest()}"')
    monkeypatch.setattr(FakeKey, "etag", opaque)
    (old, new), url, client, bucket = versions, f"{s3}/s", boto3.client("s3"), s3.removeprefix("s3://")
    markers = {"s/", "s/empty/", "s/runs_$folder$"}
    for key in markers:
        client.put_object(Bucket=bucket, Key=key)
    assert push(old, url)["sent"].all()
    shard = min(key for key in keys() if key.endswith("mlp_out_1/c.0.0"))
    size = client.head_object(Bucket=bucket, Key=shard)["ContentLength"]
    client.put_object(Bucket=bucket, Key=shard, Body=bytes(size))
    assert push(old, url).filter("sent")["path"].to_list() == [shard.removeprefix("s/")]
    paths = push(new, url)["path"]
    assert keys() == markers | {f"s/{path}" for path in paths} and np.array_equal(values(url), values(new))


@pytest.mark.parametrize(
    ("settings", "config", "reason"),
    [
        ({"AWS_PROFILE": "absent"}, "", "absent"),
        ({"AWS_ACCESS_KEY_ID": "alone"}, "", "AWS_SECRET_ACCESS_KEY"),
        ({"AWS_ENDPOINT_URL": "no endpoint"}, "", "no endpoint"),
        ({"AWS_DEFAULT_REGION": "no region"}, "", "no region"),
        ({}, "[default", "parse"),
        ({}, "[default]\ncredential_process = /no/such/program", "/no/such/program"),
    ],
)
def test_wrong_aws_settings_are_explained(settings, config, reason, hub, small, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    (path := tmp_path / "config").write_text(config)
    own = dict(AWS_CONFIG_FILE=path, AWS_SHARED_CREDENTIALS_FILE=tmp_path / "none", AWS_ENDPOINT_URL=hub.url)
    for name, value in (own | {"AWS_EC2_METADATA_DISABLED": "true"} | settings).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(InputError, match=f"AWS settings.*{reason}"):
        open_store("s3://bucket/s")
    if "AWS_PROFILE" in settings:  # a dry run needs no settings
        assert push(small, "s3://bucket/s", dry_run=True).height


def published_text(hub_copy):
    """All that a pulled or mirrored place holds in its tables and records."""
    files = [path for path in hub_copy.rglob("*") if path.is_file()]
    tables = [pl.read_parquet(path).write_json() for path in files if path.suffix == ".parquet"]
    return " ".join([*tables, *(path.read_text() for path in files if path.suffix in (".json", ".md"))])


def snapshot(tmp_path):
    folder = tmp_path / uuid.uuid4().hex
    return Path(huggingface_hub.HfApi().snapshot_download("me/acts", repo_type="dataset", local_dir=folder))


def test_a_label_that_is_undone_leaves_the_published_store_and_its_copies(hub, store, tmp_path):
    run = open_store(store).run()
    run.add_labels({"example_id": run.examples["example_id"], "x": ["swordfish", "plain"] * 150})
    probe(run, **QUICK | {"target": "x"})
    run.add_labels(sql="x || '!' as made")
    push(store, "me/acts")
    card = yaml.safe_load(split_card((first := snapshot(tmp_path)).joinpath("README.md").read_text())[0])
    assert pl.read_parquet(first / card["configs"][0]["data_files"][0]["path"])["x"][0] == "swordfish"
    copy = pull("me/acts", out=tmp_path / "copy")
    copy.run().add_labels(sql="a + 1 as theirs")
    push(copy, "me/acts")

    shutil.rmtree(run.additions.records[0].folder.path())
    for pusher in (store, copy):
        push(pusher, "me/acts")
        assert "swordfish" not in published_text(snapshot(tmp_path))
        assert {"x", "theirs"} & {*open_store(URL).run().examples.columns} == {"theirs"}
    assert {"x", "theirs"} & {*pull("me/acts", out=tmp_path / "copy").run().examples.columns} == {"theirs"}


def test_a_push_lists_what_it_sends_and_keeps_back_what_it_is_told_to(hub, llama, tmp_path, cli):
    rows = {"text": [f"{n} is" for n in range(60)], "owner": ["swordfish", "b"] * 30, "n": range(60)}
    run, one = extract(llama, prompts=rows, out=tmp_path / "s").run(), dict(layers=1, sites="resid_post")
    pl.DataFrame({"example_id": range(60), "rater": ["marlin", "c"] * 30, "fine": range(60)}).write_csv(
        tmp_path / "r.csv"
    )
    run.add_labels(sql=f"from read_csv('{tmp_path}/r.csv')")
    run.add_labels(sql="upper(owner) as loud")
    kept, dropped = probe(run, target="fine", **one), probe(run, target="n", **one)
    for label in ("owner", "rater", "loud"):
        probe(run, target="n", group=f"{label} || n % 9", **one), pca(run, color=label, **one)
    lens(run, target="n"), pca(run, **one)
    told = cli("push", run.store, "me/acts").err
    assert "labels: owner, n, rater, fine, loud" in told and kept.id in told
    assert "swordfish" in published_text(snapshot(tmp_path)) and str(tmp_path) not in published_text(
        snapshot(tmp_path)
    )

    early = pull("me/acts", out=tmp_path / "early")
    for flags in (["--without", f"owner,rater,lens,{dropped.id}"], []):  # it is remembered
        assert "made from those" in cli("push", run.store, "me/acts", *flags).err
        text = published_text(snapshot(tmp_path)).lower()
        assert "swordfish" not in text and "marlin" not in text
    for other in (early, open_store(run.store.location, results=tmp_path / "elsewhere")):
        push(other, "me/acts")
        assert published_text(snapshot(tmp_path)).lower().count("swordfish") == 0
    assert pull("me/acts", out=run.store.location).run().examples.equals(run.examples)
    copy = pull("me/acts", out=tmp_path / "copy")
    assert set(verify(copy)["status"]) == {"ok"} and copy.run().examples.columns[-2:] == ["n", "fine"]
    assert copy.sql("select kind from analyses where kind != 'label' order by all")["kind"].to_list() == [
        "pca",
        "probe",
    ]
    assert copy.sql("select distinct analysis_id from probe_results").item() == kept.id
    for name, words in (("ownr", "owner"), ("prompt", "cannot be left out")):
        assert words in cli("push", run.store, "me/acts", "--without", name, status=1).err
    push(run.store, "me/acts", without="")
    assert open_store(URL).run().examples.equals(run.examples)


def test_a_description_is_published_as_it_was_written(hub, store):
    text = "Sums, as in 'data/sums.csv'."
    open_store(store).run().add_labels(description=text)
    push(store, "me/acts", without="swapped_answer")
    assert open_store(URL).run().additions.description == text


def test_added_sites_are_published_and_an_autoencoders_weights_are_not(hub, store, tmp_path):
    run = open_store(store).run()
    run.add_site("mine", np.arange(300), at="last")
    run.add_site("secret", np.ones(300), at="last")
    features(run, sae=(sae := saelens(tmp_path / "sae")), **ANY_FIT)
    kept_back = probe(run, "a", sites="mine,secret")
    sent = push(store, "me/acts", without="site:secret")["path"]
    assert not sent.str.contains(f"autoencoders|{kept_back.id}").any()
    for copy in (pull("me/acts", out=tmp_path / "copy").run(), open_store("hf://datasets/me/acts").run()):
        assert list(copy.additions.sites) == ["mine", "sae1"]
        for name in copy.additions.sites:
            assert np.array_equal(*(each.activations(name, at="last").values for each in (copy, run)))
    features(copy, sae=sae, **ANY_FIT)
    assert (
        len(copy.additions.records) == 2 and len(list(copy.store.results.path("autoencoders").iterdir())) == 1
    )
