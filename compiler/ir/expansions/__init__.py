"""Operations that have no instruction, and cheaper forms of others, as rewrites of expressions."""
