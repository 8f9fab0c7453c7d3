"""What a model is asked. Users choose a task through the arguments of `extract`."""

__all__: list[str] = []
