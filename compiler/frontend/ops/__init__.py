"""The operators, one file for each family. Importing a file registers its operators."""

import pkgutil
from importlib import import_module

for _family in pkgutil.iter_modules(__path__):
    import_module(f".{_family.name}", __name__)
