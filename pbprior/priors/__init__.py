"""Priors, one in each file. A new subclass of PriorBuilder here adds a choice of prior.kind."""
