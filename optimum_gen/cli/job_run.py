"""Runs a prompt file or a dataset. Rank 0 alone reads and writes, and the other ranks follow its session."""

import argparse
import contextlib
import dataclasses
import importlib.util
import itertools
import logging
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from optimum_gen.cli import (
    idle_flags,
    job_report,
    model_flags,
    prompt_flags,
    replica_flags,
    sampling_flags,
    serve,
    timed_run,
)
from optimum_gen.errors import InputError
from optimum_gen.extras import install_command
from optimum_gen.generator import Generator
from optimum_gen.inputs.pooling import PoolingProcessor, able_to
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.jobs.dataset import read_dataset
from optimum_gen.jobs.embedding import EmbeddingPlanner
from optimum_gen.jobs.fields import Columns, listing, normal_name
from optimum_gen.jobs.fingerprint import fingerprint, sampled_fingerprint
from optimum_gen.jobs.job import Outline, Planner, Started
from optimum_gen.jobs.origin import Origin
from optimum_gen.jobs.output import OutputFile, ResultWriter, read_origin
from optimum_gen.jobs.records import Record, read_records
from optimum_gen.jobs.spool import Spool
from optimum_gen.options import Options
from optimum_gen.parallel.group import on_first_rank
from optimum_gen.parallel.placement import read_placement
from optimum_gen.progress import Progress
from optimum_gen.request import Output, PoolTask, Request
from optimum_gen.server.settings import Settings
from optimum_gen.startup.state import Startup

if TYPE_CHECKING:
    from optimum_gen.server.batch import CallPlanner

logger = logging.getLogger(__name__)

SOME_PROMPTS_FAILED = 3
# Beside the model and the sampling flags, these change the text, so a resumed job must keep them.
TEXT_FLAGS = (
    *("model_revision", "subfolder", "peft_model", "tokenizer", "chat_template"),
    *("use_chat_template", "max_input_tokens", "truncation_side"),
)


def run(args: argparse.Namespace, options: Options) -> int:
    with contextlib.ExitStack() as stack:
        began = read_origin(Path(args.output_file)) if args.resume else Origin()
        args, options = _with_first_defaults(args, options, began)
        job = _BatchRun(args, options, began, stack)
        # A file is checked before the seconds that torch takes to import. `datasets` must wait for the device.
        if args.prompt_file is not None and read_placement().rank == 0:
            job.open()
        startup = stack.enter_context(contextlib.closing(replica_flags.start(args, options.for_many_requests())))
        if startup.group.share(began.default_options) != began.default_options:
            raise InputError(f"An earlier version began {args.output_file}, so every host must see it to resume it.")
        outline = on_first_rank(startup.group, lambda: job.plan(startup))
        generator = Generator.from_startup(startup) if outline.needs_model else None
        if generator is not None and outline.lengths and options.wants_graphs and args.warmup != 0:
            started = time.perf_counter()
            generator.session.warm_up(outline.workload(), progress=startup.group.rank == 0)
            job.totals.warmup_seconds = time.perf_counter() - started
        if startup.group.rank == 0:
            leading = generator.session.leading() if generator else contextlib.nullcontext()
            with job.explaining_interrupts(startup), leading:
                job.generate(generator)
        elif generator is not None:
            generator.session.follow()
        if generator is not None:
            generator.save_measurements()
        startup.group.barrier()  # a launcher ends every rank when one exits with a failure
        return job.report(generator) if startup.group.rank == 0 else 0


def _with_first_defaults(
    args: argparse.Namespace, options: Options, began: Origin
) -> tuple[argparse.Namespace, Options]:
    """A flag that is left out keeps the meaning that it had when the job began."""
    flags = {name: value for name, value in began.default_flags.items() if getattr(args, name, None) is None}
    unset = {name: value for name, value in began.default_options.items() if not getattr(options, name)}
    return argparse.Namespace(**vars(args) | flags), dataclasses.replace(options, **unset)


class _BatchRun:
    """Rank 0's part."""

    def __init__(self, args: argparse.Namespace, options: Options, began: Origin, stack: contextlib.ExitStack) -> None:
        self.args, self.options, self.began, self.stack = args, options, began, stack
        self.model_name = args.served_model_name or model_flags.model_name(args)
        adapters = {name: name for name in options.adapters or ()}
        if self.model_name in adapters:
            raise InputError(f"--lora_modules names an adapter {self.model_name!r}, which is the model's name.")
        self.columns = Columns(args.keep_columns, adapters and {self.model_name: None} | adapters, began.setting_fields)
        self.params = sampling_flags.read_params(args, ignore_eos_by_default=False)
        self.totals, self.batches = job_report.Totals(), job_report.BatchPrinter(args.batch_size)

    def open(self) -> None:
        self.records = self.stack.enter_context(contextlib.closing(Spool(self._read())))
        self.has_calls = next(iter(self.records)).call is not None
        if self.has_calls:
            if missing := ", ".join(name for name in serve.EXTRA_MODULES if not importlib.util.find_spec(name)):
                raise InputError(f"OpenAI's batch format needs {missing}. Run `{install_command('serve')}`.")
            flags = idle_flags.given(self.args, sampling_flags.add_sampling_flags, prompt_flags.add_prompt_flags)
            flags += [f"--{name}" for name in ("keep_columns", "adapter") if getattr(self.args, name) is not None]
            if idle := [flag for flag in flags if flag != "--seed"]:
                logger.warning("No effect on OpenAI's requests, whose bodies hold their settings: %s", " ".join(idle))
        else:
            self._warn_of_idle_flags()
        self.output = self._open_output()
        if job_report.prints_json(self.args):
            self.output.listeners.append(job_report.print_json_line)
        elif self.args.dataset_name is not None:
            self.output.listeners.append(self.batches.add)
        if len(self.output):
            logger.info("Resuming: %d of %d prompts are done.", len(self.output), len(self.records))

    def plan(self, startup: Startup) -> Outline:
        args, processor = self.args, startup.processor
        if args.dataset_name is not None:
            self.open()
        started = time.perf_counter()
        outline = Outline(startup.options.batch_size, has_slots=startup.options.page_size is None)
        self.planner = planner = self._planner(processor, outline)
        self.planned = self.stack.enter_context(contextlib.closing(Spool(planner.plan(self.records, self.output))))
        self.totals.seconds += time.perf_counter() - started
        if len(self.output) and planner.outline.needs_model and startup.fp8 is not None and startup.fp8.measures:
            raise InputError(
                "A job that measures for FP8 cannot resume: its measurements would miss the prompts that are done. "
                "Choose another --output_file."
            )
        if isinstance(self.output, OutputFile):  # last, since it fetches the weights
            model = startup.beside_model(fingerprint)
            if self.began.has_sampled_weights:
                model |= startup.beside_model(sampled_fingerprint)
            self.output.check_model(model, is_vouched=args.same_model)
        return planner.outline

    @contextlib.contextmanager
    def explaining_interrupts(self, startup: Startup) -> Iterator[None]:
        """After a Ctrl-C, say what is kept and how to go on."""
        try:
            yield
        except KeyboardInterrupt:
            measures = startup.fp8 is not None and startup.fp8.measures
            if isinstance(self.output, OutputFile) and not measures:
                done, total = len(self.output), len(self.records)
                logger.info("%d of %d prompts are done. Run the same command with --resume to go on.", done, total)
            raise

    def generate(self, generator: Generator | None) -> None:
        """There is no generator when nothing is left that can run."""
        started = time.perf_counter()
        self.output.release()
        with Progress("Generating", len(self.records), "prompts", done=len(self.output)) as progress:
            for each, outputs in self._run(generator):
                self.output.add(each.position, each.finish(outputs))
                if error := next((output.error for output in outputs if output.error), None):
                    logger.warning("Prompt %d failed. %s", each.position + 1, error)
                else:
                    generated = (output.unwrap()[0] for output in outputs if output.finish_reason)
                    self.totals.tokens += sum(len(completion.token_ids) for completion in generated)
                    read = (request for request in each.requests if isinstance(request.task, PoolTask))
                    self.totals.tokens += sum(request.max_length for request in read)
                progress.advance(len(self.output) - progress.done)
        self.batches.flush()
        self.output.finish()
        self.totals.seconds += time.perf_counter() - started

    def report(self, generator: Generator | None) -> int:
        if generator is not None:
            self.totals.print(generator, self.args)
        if self.output.cut and not self.params.ignore_eos:
            logger.warning(
                "%d of %d answers were cut by their token budget (see --max_new_tokens) or by the end of the context.",
                self.output.cut,
                len(self.records),
            )
        if self.output.errors:
            logger.error("%d of %d prompts have an error in place of a text.", self.output.errors, len(self.records))
        return SOME_PROMPTS_FAILED if self.output.errors else 0

    def _warn_of_idle_flags(self) -> None:
        settings, columns = set[str](), set[str]()
        for record in self.records:
            settings.update(record.settings)
            columns.update(map(normal_name, record.columns or ()))
        sampling_flags.warn_of_idle(self.args, settings)
        if absent := [name for name in self.args.keep_columns or () if normal_name(name) not in {*columns, "id"}]:
            logger.warning("--keep_columns names what no record has beside its prompt: %s", listing(absent))

    def _planner(self, processor: InputProcessor, outline: Outline) -> "Planner | CallPlanner | EmbeddingPlanner":
        args = self.args
        if self.has_calls:
            from optimum_gen.server.batch import CallPlanner

            return CallPlanner(processor, Settings(served_model_name=self.model_name), args.seed, outline)
        source = "standard input" if args.prompt_file == "-" else args.prompt_file
        where = f"{source}, line" if source else f"{args.dataset_name}, row"
        if "embed" in processor.abilities:
            return self._embedding_planner(able_to("embed", processor), outline, where)
        return Planner(
            processor,
            self.params,
            lambda text, label: prompt_flags.encode_and_cut(text, label, args, processor),
            args.max_input_tokens,
            outline,
            where,
        )

    def _embedding_planner(self, processor: PoolingProcessor, outline: Outline, where: str) -> EmbeddingPlanner:
        args = self.args
        if args.dataset_name is not None and args.output_file is None:
            raise InputError("A dataset's embeddings need an --output_file.")
        flags = idle_flags.given(args, sampling_flags.add_sampling_flags, prompt_flags.add_prompt_flags)
        if unfit := [flag for flag in flags if flag not in ("--max_input_tokens", "--seed")]:
            raise InputError(f"{unfit[0]} is for generating, and this model is loaded to embed. Drop it.")
        if args.max_input_tokens > processor.max_length:
            raise InputError(f"--max_input_tokens is beyond the {processor.max_length} tokens that this model reads.")
        if self.batches.add in self.output.listeners:  # it prints generated texts
            self.output.listeners.remove(self.batches.add)
        return EmbeddingPlanner(processor, max(args.max_input_tokens, 0), outline, where)

    def _run(self, generator: Generator | None) -> Iterator[tuple[Started, list[Output]]]:
        if generator is None:
            list(self._work())  # there is none, but the records that need no model get their lines
        else:
            yield from generator.as_finished(self._work())

    def _work(self) -> Iterator[tuple[Started, list[Request]]]:
        for item in self.planned:
            if error := item.result.get("error"):
                logger.warning(
                    "Prompt %d did not run. %s", item.position + 1, error["message"] if self.has_calls else error
                )
                self.output.add(item.position, item.result)
            elif (started := self.planner.start(item)).requests:
                yield started, started.requests
            else:  # a bare echo
                self.output.add(item.position, started.finish([]))

    def _read(self) -> Iterator[Record]:
        args = self.args
        if args.prompt_file is not None:
            return read_records(args.prompt_file, args.encoding, args.column_name, self.columns)
        most = args.dataset_max_samples if args.dataset_max_samples > 0 else None
        records = read_dataset(
            args.dataset_name, args.column_name, most, args.seed, args.token, args.keep_columns, args.encoding
        )
        batches = args.n_iterations or timed_run.DEFAULT_ITERATIONS
        count = min(batches * args.batch_size, sys.maxsize)
        return itertools.islice(records, count if args.run_partial_dataset else None)

    def _open_output(self) -> ResultWriter:
        args = self.args
        if args.output_file in (None, "-"):
            return ResultWriter()
        path = Path(args.output_file)
        if path.exists() and not path.is_file() and not path.is_dir():
            raise InputError(f"{path} is not a plain file. For a pipe, use --output_file - and standard output.")
        model = model_flags.model_name(args)
        settings: dict[str, object] = {"model": os.path.realpath(model) if os.path.isdir(model) else model}
        settings["quant_config"] = args.quant_config or os.environ.get("QUANT_CONFIG", "")
        settings |= dataclasses.asdict(self.params) | {name: getattr(args, name) for name in TEXT_FLAGS}
        settings |= {"dtype": self.options.dtype, "ignore_generation_config": self.options.ignore_generation_config}
        settings["max_length"] = self.options.max_length  # it cuts an answer that has no budget
        del settings["is_chat"]  # it follows from --use_chat_template
        output = OutputFile(path, self.records, settings, args.resume)
        return self.stack.enter_context(contextlib.closing(output))
