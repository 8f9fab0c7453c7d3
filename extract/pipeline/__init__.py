"""From a task's examples to a run on disk."""
