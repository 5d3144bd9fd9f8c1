"""`python -m tensorkiln`."""

from .cli.main import main

main(prog_name="tensorkiln")
