"""The operators, one file for each family. Importing a file registers its operators; `families.py` says when."""
