"""`optimum-gen serve`: one model behind NeMo's and OpenAI's HTTP routes."""

import argparse
import contextlib
import dataclasses
import importlib.util
import itertools
import json
import logging
import os
import re
import sys
from collections.abc import Sequence

from optimum_gen.cli import model_flags, replica_flags, tensor_parallel
from optimum_gen.cli.config_file import naming_config_lines, parse_with_config
from optimum_gen.cli.console import console
from optimum_gen.cli.parsing import Parser, add_declared, group
from optimum_gen.cli.spellings import with_underscores
from optimum_gen.errors import InputError
from optimum_gen.extras import install_command
from optimum_gen.keywords.declaring import declared
from optimum_gen.keywords.foreign import NEEDLESS_IN_SERVER
from optimum_gen.options import Options
from optimum_gen.parallel.placement import read_placement
from optimum_gen.server import address
from optimum_gen.server.log_format import JsonFormatter, TextFormatter
from optimum_gen.server.settings import KEY_VARIABLE, KEYS_VARIABLE, METRICS_KEY_VARIABLE, Settings

logger = logging.getLogger(__name__)

SLOT_LENGTH_CAP = 4096  # without a pool of pages, every row takes memory for the whole length
LEAST_BATCH_SIZE = 8  # by default. A card gets more where they fit
DEFAULTS = {"batch_size": None, "bucket_size": 128}
FORMATTERS = {"text": TextFormatter, "json": JsonFormatter}
EXTRA_MODULES = ("fastapi", "uvicorn", "pydantic", "prometheus_client")
# As a browser sends it. Anything else would never match.
ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9.:_\[\]-]+")
IMAGE_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?")


def build_parser() -> Parser:
    parser = Parser(
        prog="optimum-gen serve",
        usage="%(prog)s MODEL [flags]",
        examples=["optimum-gen serve MODEL", "optimum-gen serve MODEL --port 8080 --batch_size 32 --max_length 8192"],
        common=[
            *("--host", "--port", "--api_key", "--served_model_name", "--batch_size", "--max_length", "--cache_tokens"),
            *("--device", "--dtype", "--quantize", "--lora_modules", "--replicas", "--skip_warm_up"),
            *("--config", "--tensor_parallel_size"),
        ],
        description="Serve a model over HTTP, with NeMo's PUT /generate and OpenAI's completion routes.",
        epilog="The cache is a pool of pages. --max_length defaults to the context, as far as the pool holds it.",
    )
    parser.needless = NEEDLESS_IN_SERVER
    group(parser, "server")("--config", metavar="FILE", help="read flags from this YAML file; the command line wins")
    add_declared(parser, Settings, "server")
    replica_flags.add_replica_flags(parser)
    model_flags.add_model_flags(parser, positional=True)
    tensor_parallel.add_flag(parser)
    parser.set_defaults(**DEFAULTS)
    batch_size = model_flags.action_of(parser, "batch_size")
    usual = f"{LEAST_BATCH_SIZE}; on a card, what fits, up to 128"
    batch_size.help = (batch_size.help or "").replace("%(default)s", usual)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The flags of the command line and of its config file."""
    _refuse_second_key(argv)
    args = _parse_flags(argv)
    # In `--served_model_name NAME MODEL` the flag takes both words, since it can take several names.
    names = args.served_model_name or []
    if len(names) > 1 and not _has_model(args) and "served_model_name" not in args.config_places:
        *args.served_model_name, args.model = names
    return args


def _parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    parser = build_parser()
    args = parse_with_config(parser, argv)
    args.needless_flags = list(dict.fromkeys(parser.ignored))
    return args


def _has_model(args: argparse.Namespace) -> bool:
    return args.model is not None or args.model_name_or_path is not None


def _refuse_second_key(argv: Sequence[str]) -> None:
    """vLLM's --api-key takes several. Here a second one would be printed as a stray word, or looked for on the Hub."""
    for index, flag in enumerate(argv):
        words = list(itertools.takewhile(lambda word: not word.startswith("-"), argv[index + 1 :]))
        if with_underscores(flag) != "--api_key" or len(words) < 2:
            continue
        others = _parse_flags([*argv[:index], *argv[index + 1 + len(words) :]])
        if len(words) > 2 or _has_model(others):  # or else the second word is MODEL
            raise InputError("--api_key takes one key. For several, use --api_key_file or --api_keys KEY,KEY.")


def read_options(args: argparse.Namespace) -> Options:
    if args.batch_size is None:
        return as_served(model_flags.read_options(args, batch_size=LEAST_BATCH_SIZE, fits_batch_size=True))
    return as_served(model_flags.read_options(args))


def as_served(options: Options) -> Options:
    options = dataclasses.replace(options.for_many_requests(), reuse_cache=True, slot_length_cap=SLOT_LENGTH_CAP)
    is_idle = not options.bucket_internal and (options.pages_by_default or options.page_size or options.cache_tokens)
    is_own = options.bucket_size != DEFAULTS["bucket_size"]
    return dataclasses.replace(options, bucket_size=-1) if is_idle and not is_own else options


def read_settings(args: argparse.Namespace) -> Settings:
    if args.skip_warm_up and args.warm_up_scoring:
        raise InputError("--warm_up_scoring adds to the warm-up that --skip_warm_up leaves out. Give one of them.")
    if args.metrics_port is None and args.metrics_host != Settings.metrics_host:
        raise InputError("--metrics_host needs --metrics_port.")
    origins = [origin for given in args.allowed_origins or () for origin in _listed_origins(given)]
    for origin in origins:
        if not ORIGIN.fullmatch(origin):
            raise InputError(f"--allowed_origins takes * or the likes of https://example.com:3000; got {origin!r}.")
    for folder in args.allowed_image_folders or ():
        if not os.path.isdir(folder):  # an empty name would mean the working directory
            raise InputError(f"--allowed_image_folders takes folders that exist; got {folder!r}.")
    for host in args.allowed_image_hosts or ():
        if not IMAGE_HOST.fullmatch(host):
            raise InputError(f"--allowed_image_hosts takes the likes of example.com or example.com:8080; got {host!r}.")
    given = {name: getattr(args, name) for name in declared(Settings) if name in args}
    names = [name for name in dict.fromkeys(args.served_model_name or ()) if name] or [model_flags.model_name(args)]
    given.update(_keys_from_environment(args), served_model_name=names[0], other_model_names=names[1:])
    given.update(allowed_origins=origins or None)
    settings = Settings(**given)
    if read_placement().rank == 0:  # the others answer no client, and their hosts need not have the file
        _ = settings.keys  # a bad one stops the start here
    return settings


def _listed_origins(given: str) -> list[str]:
    """vLLM takes them as one JSON list."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(given), list):
            return [str(origin) for origin in listed]
    return [given]


def _keys_from_environment(args: argparse.Namespace) -> dict[str, str | None]:
    """Any flag for API keys replaces both variables, so that a forgotten one lets nobody in."""
    variables = {}
    if (args.api_key, args.api_keys, args.api_key_file) == (None, None, None):
        variables = {"api_key": KEY_VARIABLE, "api_keys": KEYS_VARIABLE}
    if args.metrics_key is None:
        variables["metrics_key"] = METRICS_KEY_VARIABLE
    return {name: os.environ.get(variable) for name, variable in variables.items()}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = parse(argv)
    with console(args, FORMATTERS[args.log_format], libraries=("uvicorn", "asyncio")), contextlib.ExitStack() as stack:
        with naming_config_lines(args):
            must_start_ranks = tensor_parallel.settle(args)
            settings, options = read_settings(args), read_options(args)
            for name in set(settings.model_names) & set(options.adapters or ()):
                raise InputError(f"--lora_modules names an adapter {name!r}, which is the model's name.")
            if missing := [name for name in EXTRA_MODULES if importlib.util.find_spec(name) is None]:
                raise InputError(f"The server needs {', '.join(missing)}. Run `{install_command('serve')}`.")
            if must_start_ranks:
                return tensor_parallel.run_ranks(args, argv)
            listeners = stack.enter_context(address.listening(settings)) if read_placement().rank == 0 else None
        if args.needless_flags:
            logger.info(
                "These flags of vLLM's are not needed here, and change nothing: %s", " ".join(args.needless_flags)
            )
        from optimum_gen.server.lifecycle import serve

        startup = stack.enter_context(contextlib.closing(replica_flags.start(args, options, is_live=True)))
        serve(startup, settings, listeners)
    return 0
