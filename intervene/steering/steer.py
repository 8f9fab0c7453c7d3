"""`steer`: set a label, add a direction or ablate, beside random directions of the same norm."""

from collections.abc import Sequence
from typing import Annotated, Any

from ...analyze.common.asking import analysis
from ...analyze.common.samples import find_examples, require_run
from ...analyze.probes.result import ProbeResult
from ...schemas import options as o
from ...schemas.options import Flag
from ...schemas.sites import Names, Numbers
from ...store.runs import Run
from ...system.errors import InputError, require_at_least
from ...system.terminal import caution
from ..experiment import Loading
from ..texts.steered import steer_texts
from ..texts.steered_result import SteerTextResult
from .aim import Aim
from .answers import steer_answers
from .result import SteerResult

FOR_TEXTS = (
    *("prompts", "text_column", "max_new_tokens", "on", "temperature", "top_p", "samples"),
    *("chat", "chat_kwargs", "system", "encoding"),
)
"""Any of these asks for text."""


@analysis
def steer(
    run: Run,
    *,
    layer: Annotated[int | None, Flag("The layer to edit, from 0. The run need not store it.")] = None,
    layers: Annotated[Numbers | None, Flag("Several layers to edit while generating.", "RANGES")] = None,
    site: Annotated[str | None, Flag("resid_post (the default), or another site of the stream.")] = None,
    at: Annotated[
        Names | None,
        Flag(
            "The prompt's marks to edit, or all. Default: last; while generating, all.", "MARKS", listed=True
        ),
    ] = None,
    probe: Annotated[ProbeResult | str | None, Flag("A saved probe's analysis_id.", "ID")] = None,
    direction: Annotated[
        Any,
        Flag("A label, for its difference of means; a saved direction's id; or a .npy or .safetensors file."),
    ] = None,
    value: Annotated[Any, Flag("The value to set, or the class to move toward.")] = None,
    mode: Annotated[str, Flag("With a reverse probe: difference or overwrite.")] = "difference",
    strengths: Annotated[str | Sequence[float], Flag("The multiples of a direction to add.")] = "-2,-1,1,2",
    ablate: Annotated[str | None, Flag("zero, mean or direction.")] = None,
    prompt: Annotated[Any, Flag("A stored example's text, or any other to generate after.", "TEXT")] = None,
    example: o.ExampleIds = None,
    where: o.Where = None,
    sample: o.Sample = 50,
    watch: Annotated[str | None, Flag("Follow this answer. Default: the right one.", "TEXT")] = None,
    by: o.By = None,
    controls: Annotated[
        int | None, Flag("How many random directions. Default: 39; while generating, 1.")
    ] = None,
    subspace: o.Subspace = None,
    prompts: o.Prompts = None,
    text_column: o.TextColumn = None,
    max_new_tokens: Annotated[int | None, Flag("Generate up to this many tokens. Default: 40.", "N")] = None,
    on: Annotated[
        str | None, Flag("While generating, edit the prompt, the generated tokens or both.")
    ] = None,
    temperature: o.Temperature = None,
    top_p: o.TopP = None,
    samples: o.Samples = None,
    chat: o.NewChat = None,
    chat_kwargs: o.ChatKwargs = None,
    system: o.System = None,
    batch_size: o.BatchSize = None,
    dtype: Annotated[
        str | None, Flag("Generate in float32 (the default), or in the run's own dtype.")
    ] = None,
    seed: o.Seed = 0,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    recompute: o.Recompute = False,
    other_model: o.OtherModel = False,
    encoding: o.Encoding = None,
    group: o.Group = None,
) -> SteerResult | SteerTextResult:
    """Edit the stream, and report the model's answers to stored prompts, or the text that it generates.

    A reverse `probe` sets its label to `value`. Any other probe, or a `direction`, is added at each of
    `strengths`. `ablate` is zero, mean or direction. It generates if given a prompt that the run lacks, several
    layers, or any option that is about text. docs/steering.md describes each option.
    """
    options = dict(locals())
    aim, loading = Aim.of(require_run(run), options), Loading(model, device, trust_remote_code)
    generates = len(aim.sites) > 1 or any(options[name] is not None for name in FOR_TEXTS)
    only_a_prompt = prompt is not None and watch is None and by is None and example is None
    if not generates and only_a_prompt and not _holds(run, prompt):
        run.tokenizer  # noqa: B018 - a toy run has none, and says so
        caution("The run does not have this prompt, so text is generated after it.")
        generates = True
    if generates and group is not None:
        raise InputError("--group is for the interval of an effect on answers, and generated text has none.")
    if generates:
        require_at_least(0, controls=controls)
        defaults = {"at": at or "all", "controls": 1 if controls is None else controls}
        return steer_texts(run, aim, options | defaults, loading)
    for flag, given in (("--batch-size", batch_size), ("--dtype", dtype)):
        if given is not None:
            raise InputError(
                f"{flag} is for generating text. Leave it out, or ask for text with --max-new-tokens."
            )
    require_at_least(1, controls=controls)
    return steer_answers(run, aim, options | {"at": at or "last", "controls": controls or 39}, loading)


def _holds(run: Run, prompt: Any) -> bool:
    if not isinstance(prompt, str) or not prompt.strip():
        return False
    try:
        return bool(find_examples(run, None, prompt))
    except InputError:
        return False
