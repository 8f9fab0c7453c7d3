"""Every causal family of the installed transformers, as a tiny random model, against plain transformers."""

import argparse
import io
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from midstream.extract.model.families import require_supported  # noqa: E402
from midstream.schemas import ModelError  # noqa: E402
from midstream.system.errors import first_line  # noqa: E402
from support.any_family import Wrong, extract_and_check  # noqa: E402
from support.shrinking import tiny_model  # noqa: E402


def outcome(family: str) -> tuple[str, str]:
    try:
        require_supported("It", transformers.CONFIG_MAPPING[family]())
        model = tiny_model(family)
        with torch.no_grad():
            if not model(input_ids=torch.arange(2, 20)[None], use_cache=False).logits.isfinite().all():
                raise ValueError("its logits are not finite")
    except ModelError as error:
        return "refused by kind", str(error)
    except Exception as error:
        return "no tiny model", first_line(error)
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        try:
            run = extract_and_check(model, Path(folder))
        except ModelError as error:
            return "refused", str(error)
        except Wrong as error:
            return "wrong", str(error)
        except Exception:
            return "traceback", traceback.format_exc(limit=-2)
    return "right", "shares work" if run.manifest.shared else "plain batches"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts = Counter[str]()
    for name in parser.parse_args().families:
        verdict, detail = outcome(name)
        counts.update([verdict, *([f"right, and {detail}"] if verdict == "right" else [])])
        print(f"{name}: {verdict}: {detail}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts.most_common())}")
    sys.exit(bool(counts["wrong"] or counts["traceback"]))
