"""Model types that transformers lacks, and the family whose layers each has exactly."""

FAMILY_OF = {"kimi_k2": "deepseek_v3"}
