"""The flags that say how tokens are picked and when text ends."""

import argparse
import logging

from optimum_gen.cli.parsing import SWITCH, at_least, yes_or_no
from optimum_gen.params import SamplingParams
from optimum_gen.text.prompts import SAMPLING_ONLY

logger = logging.getLogger(__name__)

BEAMS_ONLY = ("length_penalty", "early_stopping")


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling and stopping").add_argument
    add("--max_new_tokens", type=at_least(1), default=100, help="tokens to generate (default: 100)")
    add("--min_new_tokens", type=at_least(0), help="forbid EOS until this many tokens are made")
    add("--do_sample", **SWITCH, help="sample, in place of taking the likeliest token")
    add("--temperature", type=float, help="default: the checkpoint's, else 1")
    add("--top_k", type=at_least(0), help="default: off")
    add("--top_p", type=float, help="default: the checkpoint's, else 1")
    add("--min_p", type=float, help="default: the checkpoint's, else 0")
    add("--repetition_penalty", type=float, help="default: the checkpoint's, else 1")
    add("--seed", type=at_least(0), default=27, help="the first prompt's seed; each next one adds 1 (default: 27)")
    add("--end_strings", nargs="+", action="extend", metavar="TEXT", help="stop at any of these, and cut it off")
    add("--include_end_string", **SWITCH, help="keep the end string in the text")
    add("--ignore_eos", action=argparse.BooleanOptionalAction, help="go on past EOS (default: in timed runs only)")
    add("--bad_words", nargs="+", action="extend", metavar="WORD", help="never produce these")
    add("--no_repeat_ngram_size", type=at_least(0), metavar="N", help="never repeat a run of this many tokens")
    add("--num_return_sequences", type=at_least(1), default=1, help="outputs per prompt, with sampling or beams")
    add("--num_beams", type=at_least(1), default=1, help="search with this many beams")
    add("--length_penalty", type=float, help="above 0 favours longer beams (default: the checkpoint's, else 1)")
    add("--early_stopping", nargs="?", const=True, type=_early_stopping, help="for beams: true, false or never")


def _early_stopping(text: str) -> bool | str:
    return "never" if text.lower() == "never" else yes_or_no(text)


def read_params(args: argparse.Namespace, ignore_eos_by_default: bool) -> SamplingParams:
    params = SamplingParams(
        max_new_tokens=args.max_new_tokens,
        min_new_tokens=args.min_new_tokens,
        do_sample=args.do_sample,
        temperature=args.temperature,
        top_k=args.top_k or 0,
        top_p=args.top_p,
        min_p=args.min_p,
        repetition_penalty=args.repetition_penalty,
        seed=args.seed,
        end_strings=args.end_strings or (),
        include_end_string=args.include_end_string,
        ignore_eos=ignore_eos_by_default if args.ignore_eos is None else args.ignore_eos,
        bad_words=args.bad_words,
        no_repeat_ngram_size=args.no_repeat_ngram_size,
        num_return_sequences=args.num_return_sequences,
        num_beams=args.num_beams,
        length_penalty=args.length_penalty,
        early_stopping=args.early_stopping,
        is_chat=getattr(args, "use_chat_template", False),
    )
    if not args.do_sample and (idle := [f"--{name}" for name in SAMPLING_ONLY if getattr(args, name) is not None]):
        logger.warning("No effect here, for lack of --do_sample: %s", " ".join(idle))
    if args.num_beams == 1 and (idle := [f"--{name}" for name in BEAMS_ONLY if getattr(args, name) is not None]):
        logger.warning("No effect here, for lack of --num_beams: %s", " ".join(idle))
    if args.include_end_string and not args.end_strings:
        logger.warning("No effect here, for lack of --end_strings: --include_end_string")
    return params
