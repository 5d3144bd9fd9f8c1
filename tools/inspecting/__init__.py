"""What a model is made of and what it compiles to, as facts and as a page."""
