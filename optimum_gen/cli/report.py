"""What a run prints and stores, under the labels and keys that optimum-habana's users parse."""

import functools
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from optimum_gen.cli.one_pass import PlainTexts
from optimum_gen.cli.terminal import write_text
from optimum_gen.cli.timing import Timing
from optimum_gen.files.folders import write_atomically
from optimum_gen.generator import Generator
from optimum_gen.request import Output
from optimum_gen.results import Completion
from optimum_gen.text.detokenizer import decode

FORMAT_VERSION = 1
GIGABYTE = 1024**3
RULE_WIDTH = 60


def line(label: str, value: object) -> str:
    return f"{label:<35} = {value}"


def figure(value: float, generator: Generator) -> str:
    """optimum-habana's scripts print every digit."""
    return str(value) if generator.options.habana_defaults else f"{value:.2f}"


def to_json(value: Any, indent: int, default: Callable[[Any], Any] | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""
    plain = json.loads(json.dumps(value, default=default), parse_constant=lambda _: None)
    return json.dumps(plain, ensure_ascii=False, indent=indent)


def memory_lines(generator: Generator) -> list[str]:
    labels = ("Memory allocated", "Max memory allocated", "Total memory available")
    sizes = generator.device.memory()
    return [line(label, f"{round(size / GIGABYTE, 2)} GB") for label, size in zip(labels, sizes, strict=True)]


@dataclass(frozen=True)
class Results:
    """The texts to show, and figures over all timed calls."""

    prompts: list[str]
    completions: list[Completion]
    timings: list[Timing]
    generator: Generator
    warmup_seconds: float

    def figures(self) -> dict[str, float]:
        return {
            "throughput": sum(timing.tokens for timing in self.timings) / sum(timing.total for timing in self.timings),
            "avg_first_token_latency": fmean(timing.first_token for timing in self.timings),
            "avg_rest_token_latency": fmean(timing.rest_token for timing in self.timings),
            "avg_e2e_latency": fmean(timing.total for timing in self.timings),
        }

    def print_texts(self) -> None:
        print("\nInput/outputs:")
        for number, (prompt, completions) in enumerate(self._by_prompt(), start=1):
            print(f"input {number}: {(prompt,)}")
            for copy, completion in enumerate(completions, start=1):
                print(f"output {number}.{copy}: {(self._whole_text(completion),)}")
            print()

    def print_stats(self, show_graphs: bool) -> None:
        figures, show = self.figures(), functools.partial(figure, generator=self.generator)
        lines = [
            "Input tokens",
            line("Throughput (including tokenization)", f"{show(figures['throughput'])} tokens/second"),
            line("Average first token latency", f"{show(figures['avg_first_token_latency'] * 1000)} ms"),
            line("Average rest token latency", f"{show(figures['avg_rest_token_latency'] * 1000)} ms"),
            line("Average end to end latency", f"{show(figures['avg_e2e_latency'] * 1000)} ms"),
        ]
        if show_graphs:
            lines.append(line("Number of HPU graphs", self.generator.graphs_built))
        dashes = "-" * (len("\n".join(lines)) if self.generator.options.habana_defaults else RULE_WIDTH)
        compilation = line("Graph compilation duration", f"{show(self.warmup_seconds)} seconds")
        print("\nStats:", dashes, *lines, *memory_lines(self.generator), compilation, dashes, sep="\n")

    def write(self, path: Path) -> None:
        results: dict[str, Any] = {"format_version": FORMAT_VERSION, **self.figures()}
        results["input"] = [[prompt] for prompt in self.prompts]
        results["output"] = [[self._whole_text(completion)] for _, _, completion in self.rows()]
        results["completions"] = [
            {"prompt": prompt, "text": each.text, "token_ids": each.token_ids, "finish_reason": each.finish_reason}
            for _, prompt, each in self.rows()
        ]
        write_atomically(path, to_json(results, indent=4) + "\n")

    def rows(self) -> list[tuple[int, str, Completion]]:
        """Each completion, behind its prompt's number and text."""
        numbered = enumerate(self._by_prompt(), start=1)
        return [(number, prompt, each) for number, (prompt, completions) in numbered for each in completions]

    def _by_prompt(self) -> list[tuple[str, list[Completion]]]:
        completions = self.completions
        each = len(completions) // len(self.prompts)
        return [(prompt, completions[row * each : (row + 1) * each]) for row, prompt in enumerate(self.prompts)]

    def _whole_text(self, completion: Completion) -> str:
        vocabulary = self.generator.processor.vocabulary
        prompt, whole = (
            decode(vocabulary.tokenizer, list(filter(vocabulary.has_text, tokens)), skip_special_tokens=True)
            for tokens in (completion.prompt_token_ids, completion.prompt_token_ids + completion.token_ids)
        )
        # A truncated prompt may end inside a character, which the completion then holds whole.
        return (prompt if whole.startswith(prompt) else prompt[:-1]) + completion.text


class LabelledTexts:
    """Streamed texts as run_generation.py prints them."""

    def begin(self, number: int, prompt: str) -> None:
        print(f"\ninput {number}: {(prompt,)}")

    def write(self, text: str) -> None:
        write_text(text, sys.stdout)


class StreamPrinter:
    """Prints the rows one after another, each as far as it has got."""

    def __init__(self, prompts: list[str], copies: int, texts: LabelledTexts | PlainTexts) -> None:
        self._texts = texts
        self._prompts = prompts
        self._copies = copies
        self._unprinted = [list[Output]() for _ in range(len(prompts) * copies)]
        self._row = 0
        self._has_heading = False

    def show(self, outputs: list[tuple[int, Output]]) -> None:
        for row, output in outputs:
            self._unprinted[row].append(output)
        while self._row < len(self._unprinted):
            if not self._has_heading:
                prompt = self._row // self._copies
                self._texts.begin(prompt + 1, self._prompts[prompt])
                self._has_heading = True
            own, self._unprinted[self._row] = self._unprinted[self._row], []
            self._texts.write("".join(output.text for output in own))
            if not own or not own[-1].is_last:
                return
            self._texts.write("\n")
            self._row += 1
            self._has_heading = False
