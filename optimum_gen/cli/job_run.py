"""Runs a prompt file or a dataset. Rank 0 alone reads and writes, and the other ranks follow its session."""

import argparse
import contextlib
import dataclasses
import itertools
import logging
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from optimum_gen.cli import job_report, model_flags, sampling_flags, timed_run
from optimum_gen.cli.prompt_flags import encode_and_cut
from optimum_gen.engine.reader import RequestReader
from optimum_gen.engine.sequence import Sequence
from optimum_gen.errors import InputError
from optimum_gen.generator import Generator
from optimum_gen.jobs.dataset import read_dataset
from optimum_gen.jobs.fingerprint import fingerprint
from optimum_gen.jobs.job import Outline, Planned, Planner, finished_result
from optimum_gen.jobs.output import Output, OutputFile
from optimum_gen.jobs.records import Record, read_records
from optimum_gen.jobs.spool import Spool
from optimum_gen.loading.startup import Startup
from optimum_gen.options import Options
from optimum_gen.parallel.group import on_first_rank
from optimum_gen.parallel.placement import read_placement
from optimum_gen.params import SamplingParams

logger = logging.getLogger(__name__)

SOME_PROMPTS_FAILED = 3
# Beside the model and the sampling flags, these change the text, so a resumed job must keep them.
TEXT_FLAGS = ("model_revision", "peft_model", "bf16", "use_chat_template", "max_input_tokens", "truncation_side")


def run(args: argparse.Namespace, options: Options) -> int:
    with contextlib.ExitStack() as stack:
        job = _BatchRun(args, stack)
        # A file is checked before the seconds that torch takes to import. `datasets` must wait for the device.
        if args.prompt_file is not None and read_placement().rank == 0:
            job.open()
        startup = model_flags.start(args, options.for_many_requests())
        outline = on_first_rank(startup.group, lambda: job.plan(startup))
        generator = Generator.from_startup(startup) if outline.lengths else None
        if generator is not None and options.wants_graphs and args.warmup != 0:
            started = time.perf_counter()
            generator.session.warm_up(outline.workload(), progress=startup.group.rank == 0)
            job.totals.warmup_seconds = time.perf_counter() - started
        if startup.group.rank == 0:
            with generator.session.leading() if generator else contextlib.nullcontext():
                job.generate(generator, startup.reader)
        elif generator is not None:
            generator.session.follow()
        if generator is not None:
            generator.save_measurements()
        startup.group.barrier()  # a launcher ends every rank when one exits with a failure
        return job.report(generator) if startup.group.rank == 0 else 0


class _BatchRun:
    """Rank 0's part."""

    def __init__(self, args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self.args, self.stack = args, stack
        self.params = sampling_flags.read_params(args, ignore_eos_by_default=False)
        self.totals, self.batches = job_report.Totals(), job_report.BatchPrinter(args.batch_size)

    def open(self) -> None:
        self.records = self.stack.enter_context(contextlib.closing(Spool(self._read())))
        self.output = self._open_output()
        if job_report.prints_json(self.args):
            self.output.listeners.append(job_report.print_json_line)
        elif self.args.dataset_name is not None:
            self.output.listeners.append(self.batches.add)
        if len(self.output):
            logger.info("Resuming: %d of %d prompts are done.", len(self.output), len(self.records))

    def plan(self, startup: Startup) -> Outline:
        args, reader = self.args, startup.reader
        if args.dataset_name is not None:
            self.open()
        started = time.perf_counter()
        source = "standard input" if args.prompt_file == "-" else args.prompt_file
        planner = Planner(
            reader,
            self.params,
            lambda text, label: encode_and_cut(text, label, args, reader),
            args.max_input_tokens,
            Outline(startup.options.batch_size),
            where=f"{source}, line" if source else f"{args.dataset_name}, row",
        )
        self.planned = self.stack.enter_context(contextlib.closing(Spool(planner.plan(self.records, self.output))))
        self.totals.seconds += time.perf_counter() - started
        if isinstance(self.output, OutputFile):  # last, since it fetches the weights
            self.output.check_model(fingerprint(startup))
        return planner.outline

    def generate(self, generator: Generator | None, reader: RequestReader) -> None:
        """There is no generator when nothing is left that can run."""
        started = time.perf_counter()
        self.output.release()
        with tqdm(total=len(self.records), initial=len(self.output), desc="Generating", unit="prompt") as bar:
            runnable = self._runnable(reader)
            for sequence, planned in generator.as_finished(runnable) if generator else runnable:
                self.output.add(planned.position, finished_result(planned, sequence))
                if sequence.failure:
                    logger.warning("Prompt %d failed. %s", planned.position + 1, sequence.failure)
                else:
                    self.totals.tokens += len(sequence.completion().token_ids)
                bar.update(len(self.output) - bar.n)
            bar.update(len(self.output) - bar.n)
        self.batches.flush()
        self.output.finish()
        self.totals.seconds += time.perf_counter() - started

    def report(self, generator: Generator | None) -> int:
        if generator is not None:
            self.totals.print(generator, self.args)
        if self.output.errors:
            logger.error("%d of %d prompts have an error in place of a text.", self.output.errors, len(self.records))
        return SOME_PROMPTS_FAILED if self.output.errors else 0

    def _runnable(self, reader: RequestReader) -> Iterator[tuple[Sequence, Planned]]:
        for item in self.planned:
            if item.tokens:
                yield reader.sequence(item.tokens, item.params), item
            else:
                logger.warning("Prompt %d did not run. %s", item.position + 1, item.result["error"])
                self.output.add(item.position, item.result)

    def _read(self) -> Iterator[Record]:
        args = self.args
        if args.prompt_file is not None:
            return read_records(args.prompt_file, args.encoding, args.column_name)
        most = args.dataset_max_samples if args.dataset_max_samples > 0 else None
        records = read_dataset(args.dataset_name, args.column_name, most, args.seed, args.token)
        batches = args.n_iterations or timed_run.DEFAULT_ITERATIONS
        count = min(batches * args.batch_size, sys.maxsize)
        return itertools.islice(records, count if args.run_partial_dataset else None)

    def _open_output(self) -> Output:
        args = self.args
        if args.output_file in (None, "-"):
            return Output()
        path = Path(args.output_file)
        if path.exists() and not path.is_file() and not path.is_dir():
            raise InputError(f"{path} is not a plain file. For a pipe, use --output_file - and standard output.")
        model = model_flags.model_name(args)
        settings = {"model": os.path.realpath(model) if os.path.isdir(model) else model}
        settings["quant_config"] = args.quant_config or os.environ.get("QUANT_CONFIG", "")
        settings |= dataclasses.asdict(self.params) | {name: getattr(args, name) for name in TEXT_FLAGS}
        settings |= {"tokenizer": args.tokenizer, "subfolder": args.subfolder}
        del settings["is_chat"]  # it follows from --use_chat_template, which older journals name in its place
        defaults = {"tokenizer": None, "subfolder": ""} | dataclasses.asdict(_default_params())
        output = OutputFile(path, self.records, settings, args.resume, defaults)
        return self.stack.enter_context(contextlib.closing(output))


def _default_params() -> SamplingParams:
    parser = argparse.ArgumentParser()
    sampling_flags.add_sampling_flags(parser)
    return sampling_flags.read_params(parser.parse_args([]), ignore_eos_by_default=False)
