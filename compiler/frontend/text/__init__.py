"""Regular expressions and Unicode, turned into tables at compile time."""
