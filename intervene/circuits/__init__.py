"""`circuit`: the edges that do a task, and how faithful they are."""
