"""The options of `steer`."""

from collections.abc import Sequence
from typing import Annotated, Any

from ...analyze.probes.result import ProbeResult
from ...schemas import options as o
from ...schemas.options import Flag
from ...schemas.sites import Names, Numbers
from ..common.experiment import MetricOptions
from .given import DIRECTION, is_file

SAMPLE = 50


class SteerOptions(MetricOptions):
    layer: Annotated[int | None, Flag("The layer to edit, from 0. The run need not store it.")] = None
    layers: Annotated[Numbers | None, Flag("Several layers to edit while generating.", "RANGES")] = None
    site: Annotated[str | None, Flag("resid_post (the default), or another site of the stream.")] = None
    at: Annotated[
        Names | None,
        Flag(
            "The prompt's marks to edit, or all. Default: last; while generating, all.", "MARKS", listed=True
        ),
    ] = None
    probe: Annotated[ProbeResult | str | None, Flag("A saved probe's analysis_id.", "ID")] = None
    direction: Annotated[
        Any,
        Flag("A label, for its difference of means; a saved direction's id; or a .npy or .safetensors file."),
    ] = None
    features: o.Features = None
    sites: o.FeatureSite = None
    value: Annotated[Any, Flag("The value to set, or the class to move toward.")] = None
    mode: Annotated[str, Flag("With a reverse probe: difference or overwrite.")] = "difference"
    strengths: Annotated[str | Sequence[float], Flag("The multiples of a direction to add.")] = "-2,-1,1,2"
    ablate: Annotated[str | None, Flag("zero, mean or direction.")] = None
    prompt: Annotated[Any, Flag("A stored example's text, or any other to generate after.", "TEXT")] = None
    example: o.ExampleIds = None
    where: o.Where = None
    sample: o.Sample = SAMPLE
    watch: Annotated[str | None, Flag("Follow this answer. Default: the right one.", "TEXT")] = None
    against: Annotated[
        Any,
        Flag("The label with a wrong answer to measure against; with --watch, that answer itself.", "LABEL"),
    ] = None
    by: o.By = None
    controls: Annotated[int | None, Flag("How many random directions. Default: 39; while generating, 1.")] = (
        None
    )
    subspace: o.Subspace = None
    prompts: o.Prompts = None
    text_column: o.TextColumn = None
    max_new_tokens: Annotated[int | None, Flag("Generate up to this many tokens. Default: 40.", "N")] = None
    on: Annotated[str | None, Flag("While generating, edit the prompt, the generated tokens or both.")] = None
    temperature: o.Temperature = None
    top_p: o.TopP = None
    samples: o.Samples = None
    chat: o.NewChat = None
    chat_kwargs: o.ChatKwargs = None
    system: o.System = None
    batch_size: o.BatchSize = None
    dtype: Annotated[str | None, Flag("Generate in float32 (the default), or in the run's own dtype.")] = None
    other_model: o.OtherModel = False
    encoding: o.Encoding = None
    group: o.Group = None

    def labels(self) -> list[str]:
        labels = [each for each in super().labels() if self.watch is None or each != self.against]
        named = isinstance(self.direction, str) and not is_file(self.direction)
        return labels + [self.direction] * (named and not self.direction.startswith(f"{DIRECTION}-"))
