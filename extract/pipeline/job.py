"""One run, from its plan to its last file: plan, check, compute, finish."""

import errno
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import polars as pl
from safetensors.numpy import save

from ...schemas.manifest import Manifest, ModelInfo, Settings, TaskInfo
from ...schemas.sites import choose_layers, parse_names, stored_sites
from ...store.disk.folder import Folder
from ...store.disk.layout import LOCAL, TOKENIZER, run_folder
from ...store.disk.writers import RunWriter, choose_id, earlier_manifests, require_run_name
from ...store.readout import READOUT, Readout
from ...system.atomic import write_sealed
from ...system.errors import InputError, StoreError
from ...system.terminal import format_bytes, say
from ...tasks.base import Labels, Task
from ...tasks.framing import Frame
from ...tasks.readers.records import sample_table
from ..model.adapters import Subject
from ..model.devices import choose_device, choose_dtype, dtype_name
from ..model.loading import Source
from ..model.precision import inference
from ..model.readouts import copy_readout
from ..model.self_checks import check_model
from ..options import Options
from .corpus import build_corpus
from .encoder import Encoded, Encoder, encode_numbers
from .parts import Computation
from .plan import estimate_bytes, make_layout, make_plan
from .tables import RunTables

LIBRARIES = ("midstream", "torch", "transformers", "tokenizers", "zarr", "numcodecs")


def default_name(source: Source, task: Task, options: Options) -> str:
    words = [source.name.rpartition("/")[2], task.title]
    words += [split] if (split := task.options.get("split")) not in (None, "test") and task.numeric else []
    words += [f"{shots}shot"] if (shots := task.options.get("shots")) else []
    words += ["chat"] * options.chat
    words += ["untrained"] * options.random_init
    return re.sub(r"[^A-Za-z0-9._+-]+", "-", "-".join(words))[-120:].strip("._+-")


class Job:
    """Making a job plans it, which needs no weights and writes nothing."""

    def __init__(
        self, source: Source, task: Task, frame: Frame, out: Path, name: str, options: Options
    ) -> None:
        require_run_name(name)
        if task.numeric != source.is_toy:
            raise InputError(
                f"{source.name} is a toy model, which takes numbers and not text. Use --task regression."
                if source.is_toy
                else f"{source.name} is a language model, and the {task.name} task is for toy models. "
                "Train some with `midstream train`."
            )
        if task.numeric and frame != Frame():
            raise InputError("A toy model takes numbers, so --chat, --system and --prefix do not apply.")
        self.source, self.task, self.out, self.name, self.options = source, task, out, name, options
        self.root, self.frame = Folder(out.resolve()), frame
        self.n_layers, self.width, self.context = source.shape
        self.layers = choose_layers(options.layers, range(self.n_layers))
        self.at = sorted(parse_names(options.at)) or ["all"]
        if "all" in self.at:
            self.at = [name for name in self.at if name in ("all", "mean")]
        self.device = choose_device(options.device)
        self.dtype = choose_dtype(options.dtype, source.dtype, self.device)
        if source.origin == "memory" and not options.random_init:
            loaded = Subject.of(source.model)
            if (options.dtype and self.dtype != loaded.dtype) or (
                options.device and self.device.type != loaded.device.type
            ):
                raise InputError("A model in memory is used as it is. Set its dtype and device yourself.")
            self.dtype, self.device = loaded.dtype, loaded.device

        # A chat template can hold today's date, and a resumed run must see the prompts that it began with.
        earlier = [
            m
            for m in earlier_manifests(self.root, name).values()
            if m and not (options.overwrite and m.complete)
        ]
        self.date = (earlier[-1].task.date if earlier else None) or date.today().isoformat()
        self.encoder = (
            None if source.is_toy else Encoder(source.tokenizer, options.bos, self.context, options.truncate)
        )
        table = sample_table(task.table, options.sample, options.seed)
        self.corpus = build_corpus(task, table, self._encode, options.skip_bad)
        self.plan = make_plan(self.corpus, self.at)
        n_arrays = len(stored_sites(self.layers))
        self.layout = make_layout(self.plan, n_arrays, self.width, options.part_rows)
        vocabulary = 1 if source.is_toy else source.config.get_text_config().vocab_size
        self.size = estimate_bytes(self.layout, n_arrays, self.width, dtype_name(self.dtype), vocabulary)

    def describe(self) -> str:
        layout = self.layout
        return (
            f"{self.name}: {layout.n_examples:,} examples, {layout.n_tokens:,} tokens, {layout.n_rows:,} rows in "
            f"{len(stored_sites(self.layers))} arrays of width {self.width}; about {format_bytes(self.size)} "
            f"({dtype_name(self.dtype)} on {self.device})."
        )

    def run(self) -> None:
        options = self.options
        self._require_disk(self.root.path(f"runs/{self.name}"))
        seed = options.seed if options.random_init else None
        subject = self.source.load(self.dtype, self.device, device_map=options.device_map, random_seed=seed)
        settings = Settings(
            weights=subject.digest(),
            examples=self.corpus.digest,
            dtype=dtype_name(self.dtype),  # type: ignore[arg-type]
            layers=self.layers,
            at=self.at,
            predict=options.predict,
        )
        run_id = choose_id(self.root, self.name, settings, self.source.settings(), options.overwrite)
        existing = earlier_manifests(self.root, self.name).get(run_id)
        try:
            if existing and RunWriter(self.root, existing).is_whole():
                RunWriter.begin(self.out, existing, overwrite=False).tidy()
                say(f"{self.name} is already complete.")
                return
            self._require_disk(run_folder(self.root, self.name, run_id).path())
            with inference(subject):
                self._extract(subject, settings, run_id)
        except OSError as error:
            cure = (
                "Free some space, then"
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
                else "Once that is mended,"
            )
            raise StoreError(
                f"Cannot write to {self.out}: {os.strerror(error.errno) if error.errno else error}. "
                f"Finished parts are kept. {cure} run the same command to resume."
            ) from None

    def _encode(self, labels: Labels) -> Encoded:
        example = self.task.example(labels, self.source.tokenizer)
        if not self.encoder:
            return encode_numbers(example, self.context)
        return self.encoder.encode(
            self.frame.apply(example, self.source.tokenizer, date.fromisoformat(self.date))
        )

    def _require_disk(self, written: Path) -> None:
        needed = self.size - sum(
            path.stat().st_size for path in written.rglob("[a-z]*.*") if ".partial" not in str(path)
        )
        free = shutil.disk_usage(
            next(path for path in (self.root.root, *self.root.root.parents) if path.exists())
        ).free
        if needed > free:
            raise StoreError(
                f"The run needs about {format_bytes(needed)} of disk, and {format_bytes(free)} is free. "
                "Narrow it with --layers, --at or --sample, or choose another --out."
            )

    def _extract(self, subject: Subject, settings: Settings, run_id: str) -> None:
        if (
            not subject.is_toy
            and self.corpus.tokens.max() >= subject.model.get_input_embeddings().weight.shape[0]
        ):
            raise InputError(
                "The tokenizer has tokens that the model has no embedding for. Is it the model's own?"
            )
        readout = copy_readout(subject)
        checks, shared = check_model(subject, readout, self.corpus.check_sequences())
        source, options = self.source, self.options
        manifest = Manifest(
            name=self.name,
            id=run_id,
            settings=settings,
            model=ModelInfo(
                name=source.name,
                origin=source.origin,
                revision=source.revision,
                family=subject.family,
                n_layers=self.n_layers,
                width=self.width,
                parallel=subject.layout.parallel,
                random_init=options.random_init,
                spread=options.device_map is not None,
                config=source.settings(),
            ),
            task=TaskInfo(
                name=self.task.name,
                options=self.task.options | {k: v for k, v in asdict(self.frame).items() if v},
                groups=dict(self.task.groups),
                sample=options.sample,
                seed=options.seed,
                bos=self.encoder
                and bool(self.corpus.tokens[0] in (self.encoder.habit[:1] or [self.encoder.bos_id])),
                date=self.date if self.frame.uses_date(source.tokenizer) else None,
                notes=self.corpus.notes,
            ),
            layout=self.layout,
            readout=readout.info,
            shared=shared,
            checks=checks,
            device=self.device.type,
            versions={library: version(library) for library in LIBRARIES},
            columns=source.columns,
        )
        writer = RunWriter.begin(self.out, manifest, options.overwrite)
        if source.path:
            places = [str(source.path), os.path.relpath(source.path, self.root.root)]
            write_sealed(writer.folder.path(LOCAL), {"model": places})
        n_parts = writer.manifest.layout.n_parts
        todo = [part for part in range(n_parts) if not writer.is_done(part)]
        if len(todo) < n_parts:
            say(f"Resuming: {n_parts - len(todo)} of {n_parts} parts are done.")
        tokenizer = self.encoder and self.encoder.tokenizer
        shared = shared and writer.manifest.shared
        Computation(
            subject,
            self.task,
            self.corpus,
            self.plan,
            writer,
            shared,
            tokenizer,
            source.end_tokens(subject),
            self.context,
        ).run(todo)
        self._finish(writer, readout)

    def _finish(self, writer: RunWriter, readout: Readout) -> None:
        receipts = (writer.receipt(part) or {"outputs": []} for part in range(writer.manifest.layout.n_parts))
        outputs = {index: rest for receipt in receipts for index, *rest in receipt["outputs"]}
        tokenizer = self.encoder and self.encoder.tokenizer
        tables = RunTables(self.name, self.corpus, self.plan, outputs, tokenizer)
        contents: dict[str, Callable[[Path], Any]] = {
            "tables/examples.parquet": tables.write_examples,
            "tables/tokens.parquet": tables.write_tokens,
            "tables/marks.parquet": tables.write_marks,
            READOUT: lambda path: path.write_bytes(save(readout.tensors)),
        }
        if tokenizer:
            contents[TOKENIZER] = lambda path: path.write_bytes(tokenizer.to_str().encode())
        else:
            writer.manifest.columns["mse"] = tables.mse()
        writer.finish(contents)
        writer.tidy()
        judged = pl.Series(
            [rest[1] for rest in outputs.values()] if tokenizer else [], dtype=pl.Boolean
        ).drop_nulls()
        say(
            f"{self.name} is complete"
            + (f": {judged.sum():,} of {len(judged):,} correct." if len(judged) else ".")
        )
