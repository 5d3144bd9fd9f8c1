"""`python -m tensorkiln`."""

from .api.cli.main import main

main(prog_name="tensorkiln")
