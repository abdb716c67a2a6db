"""scripts/run_generation.py: `optimum-gen generate` with the defaults and the output of optimum-habana's script."""

from optimum_gen.cli import generate
from optimum_gen.cli.parsing import Parser


def build_parser() -> Parser:
    return generate.build_parser(habana_defaults=True)


def main(argv: list[str] | None = None) -> int:
    return generate.main(argv, habana_defaults=True)
