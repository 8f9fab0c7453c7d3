"""Labels and marks that were added to a run after its extraction."""
