"""CPU descriptions, and the templates that are written over them."""
