"""Hangs and what ends them, on every path. The last rank is the one at fault."""
