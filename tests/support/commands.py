"""Commands in processes of their own, forked from one that has done the imports, so that they start at once."""

import multiprocessing
import os
import sys
import time
from functools import partial

from .hub import TOKEN

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *(
            f"midstream.{name}"
            for name in (
                "cli.app",
                "extract.api",
                "extract.toys.grid",
                "analyze.probes.sweep",
                "analyze.lenses.logit_lens",
                "store.remote.pull",
            )
        ),
        *(
            f"midstream.{name}"
            for name in ("extract.pipeline.execution", "extract.engine.editor", "intervene.swaps.swap")
        ),
        *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
        *("transformers.models.auto.modeling_auto", "huggingface_hub.hf_api", "zarr"),
    ]
)


def _main(words, hub, errors):
    import huggingface_hub

    from midstream.cli import main

    os.setsid()
    os.dup2(errors.fileno(), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.environ["HF_TOKEN"] = TOKEN
    huggingface_hub.HfApi = partial(huggingface_hub.HfApi, endpoint=hub)
    huggingface_hub.constants.HF_HUB_DISABLE_XET = True
    sys.argv = ["midstream", *words]
    os.write(2, b"\n")
    main()


class Command:
    """`midstream …`, leading a process group, with the Hub at the address `hub`."""

    def __init__(self, words, hub):
        self.pipe, theirs = FORKS.Pipe(duplex=False)
        self.process = FORKS.Process(target=_main, args=(words, hub, theirs))
        self.process.start()
        theirs.close()
        os.read(self.pipe.fileno(), 1)
        self.pid, self.began, self.errors = self.process.pid, time.monotonic(), ""

    def running(self):
        return self.process.is_alive()

    def wait(self):
        """The exit status. It sets `errors` to what went to stderr, and `seconds`."""
        while block := os.read(self.pipe.fileno(), 2**16):
            self.errors += block.decode(errors="replace")
        self.process.join()
        self.seconds = time.monotonic() - self.began
        return self.process.exitcode
