"""The flags that shape a prompt: chat templates and truncation."""

import argparse
import logging

from optimum_gen.cli.parsing import SWITCH
from optimum_gen.errors import InputError
from optimum_gen.text.detokenizer import UNFINISHED, decode
from optimum_gen.text.markers import ChatText
from optimum_gen.text.prompts import PromptReader

logger = logging.getLogger(__name__)

DEFAULT_PROMPTS = (
    "DeepSpeed is a machine learning framework",
    "He is working on",
    "He has a",
    "He got all",
    "Everyone is happy and I can",
    "The new movie that got Oscar this year",
    "In the far far distance from our galaxy,",
    "Peace is the only way",
)


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompts").add_argument
    add(
        "--prompt",
        nargs="*",
        action="extend",
        metavar="TEXT",
        help="one or more prompts; a timed run repeats them to fill --batch_size",
    )
    add("--use_chat_template", **SWITCH, help="make each prompt the user's turn in a chat of its own")
    add(
        "--max_input_tokens",
        type=int,
        default=0,
        metavar="N",
        help="truncate longer prompts to this many tokens, and say so",
    )
    add(
        "--truncation_side",
        choices=("left", "right"),
        default="right",
        help="the end of a prompt that --max_input_tokens cuts (default: right)",
    )


def encode_prompt(text: str, label: str, args: argparse.Namespace, processor: PromptReader) -> list[int]:
    """The tokens of one prompt, as a chat and truncated if the flags say so."""
    return encode_and_cut(text, label, args, processor)[0]


def encode_and_cut(text: str, label: str, args: argparse.Namespace, processor: PromptReader) -> tuple[list[int], bool]:
    """The tokens, and whether they were truncated."""
    whole = processor.encode(text, label)
    if args.use_chat_template:
        whole = _chat(text, label, processor)
    limit = args.max_input_tokens
    if limit <= 0 or len(whole) <= limit:
        return whole, False

    # Only the user's own tokens are cut, so that BOS and the chat's framing survive.
    own_text = text
    if args.use_chat_template:  # where a marker that the prompt spells is text, and takes several tokens
        own_text = ChatText([text], processor.render_chat([{"role": "user", "content": text}], label).markers)
    own = processor.encode(own_text, label, add_special_tokens=False)
    if own[0] == processor.tokenizer.bos_token_id and not args.use_chat_template:
        own = own[1:]
    for keep in range(limit - (len(whole) - len(own)), 0, -1):
        kept = own[:keep] if args.truncation_side == "right" else own[-keep:]
        if args.use_chat_template:
            tokens = _chat(decode(processor.tokenizer, kept).strip(UNFINISHED), label, processor)
        else:
            start = next(at for at in range(len(whole)) if whole[at : at + len(own)] == own)
            tokens = whole[:start] + kept + whole[start + len(own) :]
        if len(tokens) <= limit:
            logger.warning(
                "%s was truncated from %d tokens to %d by --max_input_tokens.", label, len(whole), len(tokens)
            )
            return tokens, True
    raise InputError(f"--max_input_tokens {limit} leaves no room beside the {len(whole) - len(own)} template tokens.")


def _chat(text: str, label: str, processor: PromptReader) -> list[int]:
    return processor.encode_chat([{"role": "user", "content": text}], label)
