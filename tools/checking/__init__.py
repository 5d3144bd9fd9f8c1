"""Whether a model is valid, whether a target runs it, and whether it gives a reference's numbers."""
