"""What every experiment is made of: pairs, conditions, a metric, and the effects that they give."""
