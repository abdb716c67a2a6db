"""Prompt mode: generate once, or warm up and generate a few times against the clock, and report."""

import argparse
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable
from pathlib import Path

from optimum_gen.cli import model_flags, one_pass, report, sampling_flags, standard_input
from optimum_gen.cli.console import shows_progress
from optimum_gen.cli.parsing import SWITCH, SWITCH_OR_VALUE, at_least
from optimum_gen.cli.profiling import TRACE_FOLDER, profiler
from optimum_gen.cli.prompt_flags import DEFAULT_PROMPTS, encode_prompt
from optimum_gen.cli.terminal import note
from optimum_gen.cli.timing import Timing, timed_call
from optimum_gen.errors import InputError
from optimum_gen.files.folders import require_writable
from optimum_gen.generator import Generator
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.options import Options
from optimum_gen.parallel.placement import read_placement
from optimum_gen.params import SamplingParams
from optimum_gen.progress import Progress
from optimum_gen.request import Output, Request
from optimum_gen.results import Completion

logger = logging.getLogger(__name__)

DEFAULT_WARMUP, DEFAULT_ITERATIONS = 3, 5


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    when = "A run is timed under run_generation.py, or with --warmup, --n_iterations, --simulate_dyn_prompt or "
    when += "--profiling_steps. Otherwise it makes one pass, as with --stream."
    add = parser.add_argument_group("timing and output", when).add_argument
    add(
        "--warmup",
        type=at_least(0),
        metavar="N",
        help=f"untimed calls before the timed ones; 0 also skips building graphs (default: {DEFAULT_WARMUP})",
    )
    add(
        "--n_iterations",
        type=at_least(1),
        metavar="N",
        help=f"time this many calls (default in a timed run: {DEFAULT_ITERATIONS})",
    )
    add("--stream", **SWITCH, help="print the text as it is made: one pass, stopping at EOS")
    add("--output_dir", metavar="DIR", help="write results.json here")
    length = at_least(1, most=2**24)  # beyond any context, and still a list that memory holds
    add(
        "--simulate_dyn_prompt",
        type=length,
        nargs="*",
        metavar="N",
        help="time prompts of these lengths, one length per call in turn",
    )
    add("--show_graphs_count", **SWITCH, help="print the number of graphs")
    add("--show_expert_load", **SWITCH, dest="count_expert_load", help="print how evenly each MoE layer is used")
    add("--clear_hpu_graphs_cache", **SWITCH, help="drop the captured graphs after each call")
    add("--verify", **SWITCH, help="compare the logits with plain transformers on the CPU")

    add = parser.add_argument_group("profiling").add_argument
    add("--profiling_steps", type=at_least(0), default=0, help="trace this many steps into hpu_profile/generate")
    add("--profiling_warmup_steps", type=at_least(0), default=0, help="steps to run before the trace begins")
    add("--profiling_record_shapes", **SWITCH_OR_VALUE, help="record tensor shapes")
    add("--profile_whole_sequences", **SWITCH, help="count whole calls as steps, in place of tokens")


@dataclasses.dataclass
class TimedRows:
    """The rows of one call. Each timed call tokenizes afresh, since throughput includes that."""

    args: argparse.Namespace
    processor: InputProcessor
    params: SamplingParams
    is_timed: bool
    texts: report.LabelledTexts | one_pass.PlainTexts

    def __post_init__(self) -> None:
        given = self.args.prompt or DEFAULT_PROMPTS[: self.args.batch_size]
        count = max(len(given), self.args.batch_size) if self.is_timed else len(given)
        self.prompts: list[str] = list(itertools.islice(itertools.cycle(given), count))
        self.lengths: list[int | None] = self.args.simulate_dyn_prompt or [None]
        self.streams = self.args.stream
        self.has_beams = any(request.params.beams > 1 for request in self.requests())  # the checkpoint may ask for them
        self.streams = not (self.is_timed or self.has_beams)  # the best beam is known only at the end

    def requests(self, call: int = 0) -> list[Request]:
        length, requests = self.lengths[call % len(self.lengths)], []
        for row, text in enumerate(self.prompts):
            label = f"Prompt {row + 1}"
            tokens = encode_prompt(text, label, self.args, self.processor)
            if length is not None:
                tokens = (tokens + tokens[-1:] * length)[:length]
            params = dataclasses.replace(self.params, seed=self.args.seed + row)
            messages = [{"role": "user", "content": text}]
            # The template says whether reasoning comes first, and which markers the text must keep.
            if params.is_chat and (params.constraint or self.processor.frames_answers):
                params = self.processor.chat(messages).params(params)
            elif params.is_chat:
                params = self.processor.behind_reasoning(messages, params)
            requests += self.processor.copies(self.processor.request(tokens, params, label, streams=self.streams))
        return requests


def run(args: argparse.Namespace, options: Options) -> int:
    _check_flags(args)
    is_timed = _is_timed(args, options)
    params = sampling_flags.read_params(args, ignore_eos_by_default=is_timed)
    sampling_flags.warn_of_idle(args)
    results_file = Path(args.output_dir) / "results.json" if args.output_dir else None
    if results_file is not None:
        require_writable(results_file)
    if args.profiling_steps:
        require_writable(TRACE_FOLDER / "trace.json")

    piped_prompt = _read_piped_prompt(args, options, is_timed)

    started = time.perf_counter()
    startup = model_flags.start(args, options)
    if (piped_prompt := startup.group.share(piped_prompt)) is not None:
        args.prompt = [piped_prompt]
    if args.clear_hpu_graphs_cache and not startup.device.captures:
        logger.warning("No effect here, for lack of graphs: --clear_hpu_graphs_cache")
    is_labelled = is_timed or options.habana_defaults  # with the output that optimum-habana's users parse
    plain = one_pass.PlainTexts(has_headings=len(args.prompt or ()) != 1 or params.num_return_sequences > 1)
    rows = TimedRows(args, startup.processor, params, is_timed, report.LabelledTexts() if is_labelled else plain)
    if rows.has_beams and args.verify:
        raise InputError("--verify follows one sequence, and the checkpoint asks for beams. Add --num_beams 1.")
    calls = [rows.requests(call) for call in range(len(rows.lengths))]
    # The memory check leaves out a budget that nobody chose, since its cache grows only as far as the text does.
    sized = [request.max_length for call in calls for request in call if not request.params.is_open_ended]
    generator = Generator.from_startup(startup, max(sized, default=None))
    level = logging.INFO if is_labelled or args.verbose else logging.DEBUG
    logger.log(level, "Model initialization took %.3fs", time.perf_counter() - started)

    warmup_seconds = _warm_up(generator, rows, calls) if is_timed else 0.0
    logger.log(level, "Running generate...")
    with profiler(args, generator) as (after_step, after_call):
        timings = []
        for call in range((args.n_iterations or DEFAULT_ITERATIONS) if is_timed else 1):
            if args.simulate_dyn_prompt:
                print(f"Generating for shape, {rows.lengths[call % len(rows.lengths)]}")
            timings.append(_call(generator, rows, call, after_step))
            after_call()

    if is_labelled and any(completion.cached_tokens for timing in timings for completion in timing.completions):
        logger.warning("The figures leave out prompt tokens that were cached. To time them, add --no-prefix_caching.")
    completions = timings[-1].completions
    if params.ignore_eos and args.ignore_eos is None and not options.habana_defaults:
        completions = _ending_at_eos(generator, rows, len(timings) - 1, completions)
    generator.save_measurements()
    results = report.Results(rows.prompts, completions, timings, generator, warmup_seconds)
    if results_file is not None and generator.group.rank == 0:
        results.write(results_file)  # before printing, which a closed pipe would cut short
    if is_labelled:
        _print_labelled(results, rows)
    else:
        _print_plain(results, rows, plain)
    if not options.habana_defaults:
        _explain_empty_answers(args, generator, completions)
    if args.count_expert_load and generator.engine.decoder is not None:
        print(*generator.engine.decoder.expert_load_report(), sep="\n")
    if args.verify:
        from optimum_gen.diagnostics.verify import verify

        print(*verify(generator, startup.source, rows.requests(len(timings) - 1)), sep="\n")
    return 0


def _read_piped_prompt(args: argparse.Namespace, options: Options, is_timed: bool) -> str | None:
    """The prompt on standard input, on rank 0. A run that has a prompt leaves that input to whoever else reads it."""
    if options.habana_defaults or read_placement().rank != 0:
        return None
    is_offered = args.prompt is None and standard_input.is_piped()
    if is_offered and is_timed:  # benchmarks run in loops and under harnesses, whose input is not meant for them
        logger.info("This timed run uses the built-in prompts. To read one from standard input, add `--prompt -`.")
    elif is_offered or args.prompt == ["-"]:
        return standard_input.read_prompt("Pipe one in, or give --prompt TEXT.")
    return None


def _print_labelled(results: report.Results, rows: TimedRows) -> None:
    generator = results.generator
    if not rows.streams:
        results.print_texts()
    results.print_stats(show_graphs=rows.args.show_graphs_count)
    stats = generator.session.stats()
    if stats.drafted or (generator.options.draft_tokens and generator.engine.decoder is not None):
        accepted = f"{stats.accepted} of {stats.drafted} ({stats.acceptance_rate:.0%})"
        print(report.line("Draft tokens accepted", accepted))


def _print_plain(results: report.Results, rows: TimedRows, texts: one_pass.PlainTexts) -> None:
    if not rows.streams:
        texts.write_all(results.rows())
    note(one_pass.figures(results.timings[0], results.generator))
    if rows.args.show_graphs_count:
        print(report.line("Number of HPU graphs", results.generator.graphs_built))


def _is_timed(args: argparse.Namespace, options: Options) -> bool:
    if args.stream:
        return False
    asks_for_timing = args.warmup is not None or args.n_iterations or args.simulate_dyn_prompt or args.profiling_steps
    return bool(options.habana_defaults or asks_for_timing)


def _ending_at_eos(generator: Generator, rows: TimedRows, call: int, timed: list[Completion]) -> list[Completion]:
    """The answers to a timed call's prompts. The call itself went on past EOS, so that its work is always the same."""
    params = dataclasses.replace(rows.params, ignore_eos=False)
    eos_ids, _ = generator.processor.vocabulary.ends(params)
    # A beam that met EOS could have won, even if none of those that were kept holds one.
    if not rows.has_beams and all(eos_ids.isdisjoint(completion.token_ids) for completion in timed):
        return timed
    return generator.complete(dataclasses.replace(rows, params=params).requests(call))


def _explain_empty_answers(args: argparse.Namespace, generator: Generator, completions: list[Completion]) -> None:
    ended_at_once = any(each.finish_reason == "eos" and not each.text.strip() for each in completions)
    has_template = generator.processor.chat_template or generator.tokenizer.chat_template
    if ended_at_once and has_template and not args.use_chat_template:
        note("This chat model ended the text at once. To ask it a question, add --use_chat_template.")


def _check_flags(args: argparse.Namespace) -> None:
    if args.prompt == []:
        raise InputError("--prompt was given without a prompt.")
    for number, text in enumerate(args.prompt or []):
        if not text:
            raise InputError(f"Prompt {number + 1} is empty.")
    if args.stream and (args.warmup or (args.n_iterations or 1) > 1 or args.simulate_dyn_prompt):
        raise InputError("--stream makes one pass. Drop it, or --warmup, --n_iterations and --simulate_dyn_prompt.")
    if (args.num_beams or 1) > 1 and (args.stream or args.verify):
        raise InputError("--stream and --verify follow one sequence. Drop them, or --num_beams.")
    if not args.profiling_steps:
        for name in ("profiling_warmup_steps", "profiling_record_shapes", "profile_whole_sequences"):
            if getattr(args, name):
                logger.warning("No effect here, for lack of --profiling_steps: --%s", name)


def _warm_up(generator: Generator, rows: TimedRows, calls: list[list[Request]]) -> float:
    rounds = DEFAULT_WARMUP if rows.args.warmup is None else rows.args.warmup
    started = time.perf_counter()
    if rounds:
        logger.info("Graph compilation...")
        # Longest first: a cache that grew later would drop the graphs built so far.
        for requests in sorted(calls, key=lambda requests: -requests[0].max_length):
            generator.warm_up_for(requests, progress=shows_progress())
    for number in range(rounds):
        print(f"Warming up iteration {number + 1}/{rounds}", flush=True)
        _call(generator, rows, number, lambda: None)
    return time.perf_counter() - started


def _call(generator: Generator, rows: TimedRows, call: int, after_step: Callable[[], None]) -> Timing:
    printer = report.StreamPrinter(rows.prompts, rows.params.num_return_sequences, rows.texts) if rows.streams else None

    def on_step(outputs: list[tuple[int, Output]]) -> None:
        after_step()
        if printer is not None:
            printer.show(outputs)

    with Progress("Generating", shown=shows_progress() and not rows.streams):
        timing = timed_call(generator, lambda: rows.requests(call), on_step)
    if isinstance(rows.texts, report.LabelledTexts):
        logger.info("Time to first token = %sms", report.figure(timing.first_token * 1000, generator))
        logger.info("Time to rest of tokens = %sms", report.figure(timing.rest_token * 1000, generator))
        logger.info("End to end latency = %sms", report.figure(timing.total * 1000, generator))
    if rows.args.clear_hpu_graphs_cache:
        generator.session.drop_graphs("--clear_hpu_graphs_cache")
    return timing
