"""The graph IR: symbolic dims, scalar expressions, types, primitives."""
