"""What a job prints. A dataset run keeps the labels that optimum-habana's users parse."""

import argparse
import functools
import sys
from dataclasses import dataclass

from optimum_gen.cli import report
from optimum_gen.generator import Generator
from optimum_gen.jobs.output import Result, encode
from optimum_gen.progress import bars_cleared

SEPARATOR = "-" * 50


def print_json_line(result: Result) -> None:
    """In UTF-8, whatever the terminal's encoding."""
    with bars_cleared():
        sys.stdout.flush()
        sys.stdout.buffer.write(encode(result))
        sys.stdout.buffer.flush()


class BatchPrinter:
    """Prints results in groups of the batch size. The engine itself refills a row as soon as it ends."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size, self._number = batch_size, 0
        self._results: list[Result] = []

    def add(self, result: Result) -> None:
        self._results.append(result)
        if len(self._results) == self._batch_size:
            self.flush()

    def flush(self) -> None:
        results, self._results = self._results, []
        if not results:
            return
        self._number += 1
        inputs = [each.get("truncated_prompt") or each["prompt"] or each["messages"] for each in results]
        outputs = [
            (prompt if isinstance(prompt, str) else "") + each["text"] if "text" in each else None
            for prompt, each in zip(inputs, results, strict=True)
        ]
        lines = [f"Batch n°{self._number}", f"Input: {inputs}", f"Output: {outputs}", SEPARATOR]
        with bars_cleared():
            if self._number == 1:
                print(SEPARATOR)
            print(*lines, sep="\n", flush=True)


@dataclass
class Totals:
    """Of this run alone. `seconds` covers tokenizing and generating, and not loading or warm-up."""

    tokens: int = 0
    seconds: float = 0.0
    warmup_seconds: float = 0.0

    def print(self, generator: Generator, args: argparse.Namespace) -> None:
        show = functools.partial(report.figure, generator=generator)
        throughput = show(self.tokens / self.seconds)
        lines = [report.line("Throughput (including tokenization)", f"{throughput} tokens/second")]
        dashes = "-" * len(lines[0])
        if args.dataset_name is not None:
            lines.append(f"Total runtime for dataset: {show(self.seconds)}")
        if args.show_graphs_count:
            lines.append(report.line("Number of HPU graphs", generator.graphs_built))
        lines += report.memory_lines(generator)
        lines += [report.line("Graph compilation duration", f"{show(self.warmup_seconds)} seconds"), dashes]
        if args.count_expert_load and generator.engine.decoder is not None:
            lines += generator.engine.decoder.expert_load_report()
        print("\nStats:", dashes, *lines, sep="\n", file=sys.stderr if prints_json(args) else sys.stdout)


def prints_json(args: argparse.Namespace) -> bool:
    """Then stdout holds nothing else."""
    return args.output_file == "-" or (args.output_file is None and args.prompt_file is not None)
