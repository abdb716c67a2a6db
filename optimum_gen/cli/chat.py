"""`optimum-gen chat`: a chat in the terminal, or one answer to a message that is piped in."""

import dataclasses

from optimum_gen.cli import model_flags, sampling_flags, standard_input
from optimum_gen.cli.chat_answer import Answerer
from optimum_gen.cli.chat_history import History
from optimum_gen.cli.console import console
from optimum_gen.cli.parsing import SWITCH, Parser
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import InputError
from optimum_gen.generator import Generator
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.options import Options
from optimum_gen.parallel.group import on_first_rank
from optimum_gen.parallel.placement import read_placement
from optimum_gen.request import Request
from optimum_gen.text.conversation import EFFORTS

UNPAGED_LENGTH_CAP = 4096  # an unpaged KV cache takes memory for its whole length at once
HOW_TO_ASK = 'Run it in a terminal, or pipe a message in, as in: echo "Hello" | optimum-gen chat MODEL'


def build_parser() -> Parser:
    parser = Parser(
        prog="optimum-gen chat",
        usage="%(prog)s MODEL [flags]",
        description="Chat with a model in the terminal. Ctrl-C stops an answer, Ctrl-D ends the chat, and /help lists "
        "the chat's commands. A message that is piped in gets one answer.",
        examples=[
            "optimum-gen chat HuggingFaceTB/SmolLM2-135M-Instruct",
            'optimum-gen chat MODEL --system_prompt "Answer in French." --do_sample',
            'echo "What is 2+2?" | optimum-gen chat MODEL',
        ],
        common=[
            *("--system_prompt", "--do_sample", "--temperature", "--max_new_tokens", "--max_length"),
            *("--reasoning_effort", "--hide_reasoning", "--device", "--dtype", "--quantize"),
        ],
    )
    add = parser.add_argument_group("chat").add_argument
    add("--system_prompt", metavar="TEXT", help="begin the chat with this system message")
    add("--reasoning_effort", choices=EFFORTS, help="how much a reasoning model thinks (default: its template's)")
    add("--hide_reasoning", **SWITCH, help="do not print the model's reasoning")
    add("--adapter", metavar="NAME", help="answer with this one of --lora_modules")
    add("--skip_warm_up", **SWITCH, help="start sooner on a card, and build each graph when it is first needed")
    sampling_flags.add_sampling_flags(parser)
    model_flags.add_model_flags(parser, positional=True)
    model_flags.action_of(parser, "seed").help = "the first answer's seed; each next one adds 1 (default: %(default)s)"
    return parser


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    with console(args):
        options = _for_a_chat(model_flags.read_options(args))
        params = sampling_flags.read_params(args, ignore_eos_by_default=False)
        sampling_flags.warn_of_idle(args)
        placement, is_interactive = read_placement(), standard_input.is_terminal()
        if is_interactive and placement.size > 1:
            raise InputError(
                "An interactive chat runs on one rank, since a launcher takes Ctrl-C for itself. "
                "On several ranks, pipe a message in, or run `serve` and use a chat client."
            )
        message = "Hello"  # in an interactive chat, a trial of the settings
        if not is_interactive and placement.rank == 0:
            message = standard_input.read_prompt(HOW_TO_ASK)

        startup = model_flags.start(args, options)
        _require_chat_model(startup.processor, model_flags.model_name(args))
        history = History(startup.processor, params, args.system_prompt, args.reasoning_effort)
        on_first_rank(startup.group, lambda: history.check(message))  # before any weights are loaded
        generator = Generator.from_startup(startup)
        answerer = Answerer(generator, shows_reasoning=not args.hide_reasoning, is_interactive=is_interactive)
        if is_interactive:
            from optimum_gen.cli.chat_terminal import converse

            if generator.device.builds_per_shape and not args.skip_warm_up:
                _warm_up(generator, history.next_turn(message).request)
            converse(model_flags.model_name(args), history, answerer)
        elif placement.rank == 0:
            with generator.session.leading():
                answerer.answer(history.next_turn(message))
        else:
            generator.session.follow()
        generator.save_measurements()
    return 0


def _for_a_chat(options: Options) -> Options:
    """A paged KV cache that outlives each answer, so that a turn reads only what the chat has gained."""
    if options.batch_size > 1:
        raise InputError("A chat is one sequence. Drop --batch_size, or use `optimum-gen serve` for many users.")
    return dataclasses.replace(options.for_many_requests(), reuse_cache=True, slot_length_cap=UNPAGED_LENGTH_CAP)


def _require_chat_model(processor: InputProcessor, name: str) -> None:
    if "generate" not in processor.abilities:
        raise processor.cannot("chat")
    if not (processor.chat_template or getattr(processor.tokenizer, "chat_template", None)):
        raise InputError(
            f"{name} has no chat template, so it is probably a base model. Name its instruct or chat variant, "
            "give a template with --chat_template FILE, or continue a text with `optimum-gen generate`."
        )


def _warm_up(generator: Generator, request: Request) -> None:
    """Build the graphs for a chat of any length, with the sampling settings of `request`."""
    processor = generator.processor
    any_chat = Workload.anything(processor.max_length, 1, processor.vocab_size)
    samplers = Workload.of([request], processor.vocabulary, processor.vocab_size).samplers
    generator.session.warm_up(dataclasses.replace(any_chat, samplers=samplers), progress=True)
