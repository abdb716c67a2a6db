"""The sampler's tensor functions, and what restricts it: bans, grammars and constraints. It knows no sequence."""
