"""A model's inputs and outputs as files: read as people save them, and written."""
