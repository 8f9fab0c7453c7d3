"""What any program needs: errors, durable files, the terminal and lazy imports."""

__all__: list[str] = []
