"""Carrying out a job: tell which run it is, check the model, compute the parts, and finish."""

import errno
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np

from ...schemas.manifest import FORMAT, Manifest, Settings
from ...schemas.sites import SITE_KINDS
from ...store.disk.identity import Identity
from ...store.disk.layout import LOCAL, readout_path, run_folder, run_manifests
from ...store.disk.shards import ShardShape, read_whole
from ...store.disk.vouchers import Vouchers
from ...store.disk.writers import RunWriter, choose_id
from ...store.labels.carrying import carrying_labels
from ...store.readout import Readout
from ...system.atomic import SCRATCH, write_sealed
from ...system.errors import InputError, ModelError, StoreError
from ...system.terminal import caution, format_bytes, say, status
from ..engine.answering import accuracy, answer_notes
from ..engine.passes import Engine
from ..model.adapters import Adapter
from ..model.attention import showing_patterns
from ..model.devices import launch_rank
from ..model.families import needs_eager_attention
from ..model.inner_checks import check_inside
from ..model.precision import in_float32
from ..model.readouts import copy_readout
from ..model.row_check import RowCheck, StoredRows, engine_for
from ..model.self_checks import abilities_of, check_model
from ..model.signatures import make_signature, require_wide_weights, same_signature
from .generating import Generating
from .job import Job
from .joins import choose_joins, keep_joins
from .manifest import make_manifest
from .parts import Computation
from .spool import Spool
from .tables import RunTables

Checks = dict[str, float | None]
COARSE, RUINED = 0.1, 0.5
"""How far a 16-bit dtype may move a vector, as a share of its length, before a caution and before a refusal."""


def execute(job: Job) -> None:
    try:
        _require_disk(job, job.root.path(f"runs/{job.name}"))
        vouchers = Vouchers(job.root, job.name, *launch_rank())
    except OSError as error:
        raise _cannot_write(job, error) from None
    earlier = [each for each in run_manifests(job.root, job.name).values() if each and each.model.random_init]
    if earlier and job.options.random_init and not job.options.overwrite:
        job.model.has_weights([each.settings.weights for each in earlier])  # or else it is refused below
    with job.model.running() as adapter:
        if job.inner:  # its projections would be copied without their scales
            require_wide_weights(adapter)
        if not adapter.can_take(job.corpus.highest_tokens()):
            raise InputError(
                "The tokenizer has tokens that the model has no embedding for. Is it the model's own?"
            )
        try:
            _execute(job, adapter, vouchers)
        except OSError as error:
            raise _cannot_write(job, error) from None


def _execute(job: Job, adapter: Adapter, vouchers: Vouchers) -> None:
    def attending() -> AbstractContextManager[None]:
        return showing_patterns(adapter) if "pattern" in job.sites else nullcontext()

    @cache
    def checks() -> Checks:
        with attending():
            errors = _check(job, adapter)
            if "pattern" in job.sites:
                _require_same_attention(adapter, identity)
            return errors

    identity, generating, spool = _identify(job, adapter), None, None
    if job.sampling:
        generating = Generating(job, job.sampling, identity)
        generating.run(lambda: Engine(adapter, abilities_of(checks())))
        identity = replace(
            identity, settings=identity.settings.model_copy(update={"examples": job.corpus.digest})
        )
        if not ((spool := generating.spool) and spool.has(range(len(job.corpus)))):
            checks.cache_clear()  # the texts are longer than the prompts that were checked
    alike = [
        each for each in run_manifests(job.root, job.name).values() if each and not identity.differences(each)
    ]
    identity = replace(
        identity, unlike=[each.id for each in alike if not _gives_stored_rows(job, adapter, each)]
    )
    with attending():
        _write_run(job, adapter, identity, vouchers, checks, spool)
    if generating:
        generating.journal.clear()


def _require_same_attention(adapter: Adapter, identity: Identity) -> None:
    """Call it under eager attention, which in transformers 5.23 adds Falcon's ALiBi twice."""
    if identity.signature and not needs_eager_attention(adapter.config):
        with in_float32(adapter.model):
            if not same_signature(adapter, identity.signature):
                raise ModelError(
                    f"This {adapter.family} model gives other activations when it shows its attention patterns. "
                    "Upgrade transformers, or leave pattern out of --sites."
                )


def _cannot_write(job: Job, error: OSError) -> StoreError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return StoreError(
        f"Cannot write to {job.out}: {os.strerror(error.errno) if error.errno else error}. Finished parts are "
        f"kept. {'Free some space, then' if full else 'Once that is mended,'} run the same command to resume."
    )


def _require_disk(job: Job, written: Path) -> None:
    root = job.root.root
    files = {path for path in written.rglob("[a-z]*.*") if SCRATCH not in str(path)}
    files |= {
        job.root.path(readout_path(each))
        for each in run_manifests(job.root, job.name).values()
        if each and each.complete
    }
    needed = job.size - sum(path.stat().st_size for path in files if path.exists())
    free = shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free
    if needed > free:
        raise StoreError(
            f"The run needs about {format_bytes(needed)} of disk, and {format_bytes(free)} is free. "
            f"{job.describe_patterns()}Narrow it with --sites, --layers, --at or --sample, or choose another --out."
        )


def _identify(job: Job, adapter: Adapter) -> Identity:
    model = job.model
    settings = Settings(
        weights=model.weights_digest(),
        examples=job.corpus.digest,
        dtype=cast(Any, job.dtype),
        layers=job.layers,
        at=job.at,
        predict=job.options.predict,
        sites=job.sites,
    )
    end_tokens = model.limits.end_tokens if job.options.predict or job.sampling else ()
    signature = make_signature(
        adapter, job.corpus.check_sequences()[0], model.source.shape.context, end_tokens
    )
    return Identity(settings, model.source.settings(), signature, model.alterable)


def _gives_stored_rows(job: Job, adapter: Adapter, manifest: Manifest) -> bool:
    """Whether the model gives some rows that a run with the job's settings has already written.

    A signature covers only the start of a prompt, and a run of format 1 has none.
    """
    corpus, plan, alterable = job.corpus, job.plan, job.model.alterable
    engine = engine_for(adapter, manifest, corpus.sequence(0), alterable)
    check = RowCheck(engine, manifest, manifest.settings.layers)
    array = f"activations/{check.site}"
    for part, shard in RunWriter(job.root, manifest).whole_shards(array):
        shape = ShardShape.of(manifest, array)
        for rank in plan.ranks(manifest.layout, part):
            index, rows = int(plan.order[rank]), plan.rows(rank)
            here = np.flatnonzero(rows // shape.part_rows == part)
            if len(here) and check.wants(sequence := corpus.sequence(index)):
                check.add(StoredRows(sequence, here, read_whole(shard, shape, rows[here] % shape.part_rows)))
        if check.is_full:
            break
    with in_float32(adapter.model):
        return check.problem(alterable) is None


def _write_run(
    job: Job,
    adapter: Adapter,
    identity: Identity,
    vouchers: Vouchers,
    check: Callable[[], Checks],
    spool: Spool | None,
) -> None:
    run_id = choose_id(job.root, job.name, identity, job.options.overwrite)
    existing = run_manifests(job.root, job.name).get(run_id)
    if existing and existing.codec != job.options.codec:
        say(
            f"{job.name} keeps the --codec {existing.codec} that it began with. To change it, use --overwrite."
        )
    if existing and RunWriter(job.root, existing).is_whole(vouchers):
        RunWriter.begin(job.out, existing, identity, overwrite=False).tidy()
        status(f"{job.name} is already complete.")
        return
    if existing and existing.format < FORMAT:
        raise StoreError(
            f"The run {job.name!r} is {'damaged' if existing.complete else 'unfinished'}, and of format "
            f"{existing.format}, which is no longer written. Compute it anew with --overwrite, or name another --run."
        )
    _require_disk(job, run_folder(job.root, job.name, run_id).path())
    checks = check()
    readout = copy_readout(adapter, job.arrays)
    if not (existing and existing.task.answers):
        choose_joins(job, Engine(adapter, abilities_of(checks)))
    manifest = make_manifest(job, adapter, run_id, identity, readout.info, checks)
    writer = RunWriter.begin(job.out, manifest, identity, job.options.overwrite)
    keep_joins(job, writer.manifest.task.answers)
    if path := job.model.source.path:
        places = [str(path)]
        with suppress(ValueError):  # on Windows, no path leads from one drive to another
            places.append(os.path.relpath(path, job.root.root))
        write_sealed(writer.folder.path(LOCAL), {"model": places})
    engine = Engine(adapter, replace(abilities_of(checks), packs=manifest.shared and writer.manifest.shared))
    Computation(job, engine, writer, vouchers, spool).run()
    _finish(job, writer, readout)


def _check(job: Job, adapter: Adapter) -> Checks:
    checks = check_model(
        adapter, copy_readout(adapter), job.corpus.check_sequences(), shared=int(job.plan.shared.max())
    )
    if job.inner:
        with in_float32(adapter.model):
            checks |= check_inside(adapter, {site.name for site in job.arrays}, job.layers)
    _judge_rounding(job, checks.get("rounding") or 0)
    abilities = abilities_of(checks)
    halves = [name for name in job.sites if SITE_KINDS[name].difference]
    if halves and not abilities.exact:
        raise ModelError(
            f"{halves[0]} cannot be stored for this {adapter.family} model: for attention or for the MLP, no "
            "one module's output is what the stream gains. Leave out --sites, and it is derived from the stream."
        )
    if not abilities.packs and not adapter.is_tiny:
        reason = (
            "the sharing check failed"
            if adapter.layouts[0].packs
            else "this model does not give the same when its prompts are packed"
        )
        say(f"Using plain batches, since {reason}. The numbers are the same; it takes longer.")
    return checks


def _judge_rounding(job: Job, error: float) -> None:
    finding = (
        f"In {job.dtype}, this model's activations are typically up to {error:.0%} off those of float32."
    )
    if error > RUINED:
        raise ModelError(f"{finding} Use --dtype float32.")
    if error > COARSE:
        caution(f"{finding} For finer work, use --dtype float32.")


def _finish(job: Job, writer: RunWriter, readout: Readout) -> None:
    receipts = (writer.receipt(part) or {"outputs": []} for part in range(writer.manifest.layout.n_parts))
    tables = RunTables(job, {index: rest for receipt in receipts for index, *rest in receipt["outputs"]})
    writer.manifest.columns |= job.handler.run_columns(tables.tokens)
    rules, scored = writer.manifest.task.answers, job.options.predict and not job.sampling
    notes = answer_notes(tables.answers, rules.turn) if rules and scored else []
    writer.manifest.task.notes += [note for note in notes if note not in writer.manifest.task.notes]
    writer.finish(tables.files() | job.handler.files(), readout.write, carrying_labels)
    writer.tidy()
    for note in notes:
        say(note)
    status(f"{job.name} is complete{accuracy(tables.answers, job.handler.against)}.")
