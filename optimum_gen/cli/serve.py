"""`optimum-gen serve`: one model behind NeMo's and OpenAI's HTTP routes."""

import argparse
import contextlib
import dataclasses
import importlib.util
import os

from optimum_gen.cli import model_flags
from optimum_gen.cli.console import console
from optimum_gen.cli.parsing import SWITCH, Parser, at_least
from optimum_gen.errors import InputError, require_integer
from optimum_gen.parallel.placement import read_placement
from optimum_gen.server import address
from optimum_gen.server.settings import Settings

KEY_VARIABLE = "OPTIMUM_GEN_API_KEY"
MAX_LENGTH_CAP = 4096
EXTRA_MODULES = ("fastapi", "uvicorn", "pydantic", "prometheus_client")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        usage="%(prog)s MODEL [flags]",
        description="Serve a model over HTTP, with NeMo's PUT /generate and OpenAI's completion routes.",
        conflict_handler="resolve",
    )
    add = parser.add_argument_group("server").add_argument
    add("--host", default=Settings.host, help="the address to listen on (default: %(default)s)")
    add("--port", type=at_least(0), default=Settings.port, help="0 takes a free one (default: %(default)s)")
    add("--api_key", "--api-key", metavar="KEY", help=f"required by every route but /health (default: {KEY_VARIABLE})")
    add("--served_model_name", metavar="NAME", help="the model's name in requests (default: MODEL as given)")
    add("--log_prompts", **SWITCH, help="write each prompt to the log")
    add("--skip_warm_up", **SWITCH, help="be ready sooner, and build each graph when a request first needs it")
    add("--warm_up_scoring", **SWITCH, help="also build the graphs that score prompts (echo, compute_logprob)")

    add = parser.add_argument_group("limits").add_argument
    for name, least, meaning in (
        ("max_body_size", 1, "bytes in a request's body"),
        ("max_prompts", 1, "prompts in a request, times n"),
        ("max_queue", 0, "choices beyond the batch that may be open before requests get 429"),
        ("max_all_probs", 0, "numbers in NeMo's full_logprob"),
    ):
        default = getattr(Settings, name)
        add(f"--{name}", type=at_least(least), default=default, metavar="N", help=f"{meaning} (default: {default})")
    add("--max_new_tokens", type=at_least(1), metavar="N", help="new tokens a choice (default: all that fit)")

    model_flags.add_model_flags(parser, positional=True)
    add = parser.add_argument_group("shapes that a server sets differently").add_argument
    add("--batch_size", type=at_least(1), default=8, help="sequences that are decoded together (default: 8)")
    add("--bucket_size", type=at_least(-1), default=128, help="attend to a multiple of this many tokens (default: 128)")
    add("--max_length", type=at_least(2), help=f"tokens a sequence (default: the context, up to {MAX_LENGTH_CAP})")
    add("--reuse_cache", **SWITCH, default=True, help="always in effect: the cache is allocated whole, and kept")
    return parser


def read_settings(args: argparse.Namespace) -> Settings:
    require_integer("--port", args.port, 0, 65535)
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    # An empty key is usually an unset shell variable, and must not leave the server open.
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise InputError(f"The API key (--api_key or {KEY_VARIABLE}) must be printable ASCII, and not empty or padded.")
    if args.skip_warm_up and args.warm_up_scoring:
        raise InputError("--warm_up_scoring adds to the warm-up that --skip_warm_up leaves out. Give one of them.")
    name = args.served_model_name or model_flags.model_name(args)
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    return dataclasses.replace(Settings(**given), api_key=key, served_model_name=name)


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    with console(args):
        settings = read_settings(args)
        options = model_flags.read_options(args, max_length_cap=MAX_LENGTH_CAP)
        if missing := [name for name in EXTRA_MODULES if importlib.util.find_spec(name) is None]:
            raise InputError(f"The server needs {', '.join(missing)}. Run `pip install 'optimum-gen[serve]'`.")
        from optimum_gen.server.lifecycle import serve

        with address.listen(settings) if read_placement().rank == 0 else contextlib.nullcontext() as listener:
            serve(model_flags.start(args, options), settings, listener)
    return 0
