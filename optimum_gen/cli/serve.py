"""`optimum-gen serve`: one model behind NeMo's and OpenAI's HTTP routes."""

import argparse
import contextlib
import dataclasses
import importlib.util
import os
import re

from optimum_gen.cli import model_flags, replica_flags
from optimum_gen.cli.console import console
from optimum_gen.cli.parsing import Parser, add_declared
from optimum_gen.errors import InputError
from optimum_gen.keywords.declaring import declared
from optimum_gen.options import Options
from optimum_gen.parallel.placement import read_placement
from optimum_gen.server import address
from optimum_gen.server.settings import KEY_VARIABLE, KEYS_VARIABLE, METRICS_KEY_VARIABLE, Settings

SLOT_LENGTH_CAP = 4096  # without a pool of pages, every row takes memory for the whole length
DEFAULTS = {"batch_size": 8, "bucket_size": 128}
EXTRA_MODULES = ("fastapi", "uvicorn", "pydantic", "prometheus_client")
ORIGIN = re.compile(
    r"\*|[a-z][a-z0-9+.-]*://[a-z0-9.:_\[\]-]+"
)  # as a browser sends it: anything else would never match
IMAGE_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="optimum-gen serve",
        usage="%(prog)s MODEL [flags]",
        examples=["optimum-gen serve MODEL", "optimum-gen serve MODEL --port 8080 --batch_size 32 --max_length 8192"],
        common=[
            *("--host", "--port", "--api_key", "--served_model_name", "--batch_size", "--max_length", "--cache_tokens"),
            *("--device", "--dtype", "--quantize", "--lora_modules", "--replicas", "--skip_warm_up"),
        ],
        description="Serve a model over HTTP, with NeMo's PUT /generate and OpenAI's completion routes.",
        epilog="The cache is a pool of pages. --max_length defaults to the context, as far as the pool holds it.",
    )
    add_declared(parser, Settings, "server")
    replica_flags.add_replica_flags(parser)
    model_flags.add_model_flags(parser, positional=True)
    parser.set_defaults(**DEFAULTS)
    return parser


def as_served(options: Options) -> Options:
    options = dataclasses.replace(options.for_many_requests(), reuse_cache=True, slot_length_cap=SLOT_LENGTH_CAP)
    is_idle = not options.bucket_internal and (options.pages_by_default or options.page_size or options.cache_tokens)
    is_own = options.bucket_size != DEFAULTS["bucket_size"]
    return dataclasses.replace(options, bucket_size=-1) if is_idle and not is_own else options


def read_settings(args: argparse.Namespace) -> Settings:
    if args.skip_warm_up and args.warm_up_scoring:
        raise InputError("--warm_up_scoring adds to the warm-up that --skip_warm_up leaves out. Give one of them.")
    for origin in args.allowed_origins or ():
        if not ORIGIN.fullmatch(origin):
            raise InputError(f"--allowed_origins takes * or the likes of https://example.com:3000; got {origin!r}.")
    for folder in args.allowed_image_folders or ():
        if not os.path.isdir(folder):  # an empty name would mean the working directory
            raise InputError(f"--allowed_image_folders takes folders that exist; got {folder!r}.")
    for host in args.allowed_image_hosts or ():
        if not IMAGE_HOST.fullmatch(host):
            raise InputError(f"--allowed_image_hosts takes the likes of example.com or example.com:8080; got {host!r}.")
    given = {name: getattr(args, name) for name in declared(Settings)}
    given.update(_keys_from_environment(args), served_model_name=args.served_model_name or model_flags.model_name(args))
    settings = Settings(**given)
    if read_placement().rank == 0:  # the others answer no client, and their hosts need not have the file
        _ = settings.keys  # a bad one stops the start here
    return settings


def _keys_from_environment(args: argparse.Namespace) -> dict[str, str | None]:
    """Any flag for API keys replaces both variables, so that a forgotten one lets nobody in."""
    variables = {}
    if (args.api_key, args.api_keys, args.api_key_file) == (None, None, None):
        variables = {"api_key": KEY_VARIABLE, "api_keys": KEYS_VARIABLE}
    if args.metrics_key is None:
        variables["metrics_key"] = METRICS_KEY_VARIABLE
    return {name: os.environ.get(variable) for name, variable in variables.items()}


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    with console(args):
        settings = read_settings(args)
        options = as_served(model_flags.read_options(args))
        if settings.served_model_name in (options.adapters or ()):
            raise InputError(
                f"--lora_modules names an adapter {settings.served_model_name!r}, which is the model's name."
            )
        if missing := [name for name in EXTRA_MODULES if importlib.util.find_spec(name) is None]:
            raise InputError(f"The server needs {', '.join(missing)}. Run `pip install 'optimum-gen[serve]'`.")
        from optimum_gen.server.lifecycle import serve

        with (
            address.listen(settings) if read_placement().rank == 0 else contextlib.nullcontext() as listener,
            contextlib.closing(replica_flags.start(args, options, is_live=True)) as startup,
        ):
            serve(startup, settings, listener)
    return 0
