"""scripts/run_generation.py: `optimum-gen generate` with the defaults and the output of optimum-habana's script."""

from optimum_gen.cli import generate


def main(argv: list[str] | None = None) -> int:
    return generate.main(argv, habana_defaults=True)
