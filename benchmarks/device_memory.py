"""What the self-checks take of a device's memory, against the extraction, counted on the tests' stand-in device.

The model is an 8B Llama in bfloat16 with every width divided by `--scale`, and prompts are shortened alike. The
extraction is the least that it can be: one prompt at a time, with no predictions, keeping the last token.
"""

import argparse
import io
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import scale_model, stand_in  # noqa: E402

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=8)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 4096, 32_768], help="at full scale")
    args = parser.parse_args()
    stand_in.install()
    model = scale_model.llama(args.scale)
    weights = stand_in.state.used[0]
    for tokens in args.tokens:
        length = tokens // args.scale
        with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
            prompts = scale_model.prompts(length, 2)
            found = scale_model.peaks(
                model, args.scale, prompts=prompts, batch_tokens=length, out=Path(folder, "s")
            )
        checks, extraction = found["checks"], found["extraction"]
        print(
            f"prompts of {tokens:,} tokens: the checks take {checks / extraction:.2f}× the extraction's memory; "
            f"{checks / weights:.2f}× and {extraction / weights:.2f}× the weights",
            flush=True,
        )
