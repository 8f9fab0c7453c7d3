"""The two kinds of model: those that take text, and the toys, which take numbers.

What a store's tables hold for each stands here. Where the two are run differently, each has a class, and a
dictionary keyed by the kind chooses between them.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelKind:
    name: str
    input_column: str
    """The column of `tokens` with what the model was given."""
    input_dtype: str
    example_column: str
    """The column of `examples` by which an example is known in another run."""
    has_tokenizer: bool
    other_task: str
    """What to say when it is given a task for the other kind."""


TEXT = ModelKind(
    "language model",
    "token_id",
    "int32",
    "prompt",
    has_tokenizer=True,
    other_task="and the {task} task is for toy models. Train some with `midstream train`.",
)
NUMBERS = ModelKind(
    "toy model",
    "input",
    "float32",
    "example_id",
    has_tokenizer=False,
    other_task="which takes numbers and not text. Use --task regression.",
)
