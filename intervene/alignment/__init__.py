"""Distributed alignment search: the subspace whose interchange gives the counterfactual."""
