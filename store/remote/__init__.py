"""Publishing and downloading."""
