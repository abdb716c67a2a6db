"""Wrote data/, with release 70386aa installed: `PYTHONPATH=tests python -P tests/released/record.py`.

The files are never written again. A test that fails on them has found a break.
"""

import contextlib
import importlib
import json
import os
import shutil
import string
import tempfile
from pathlib import Path
from unittest import mock

from released import interface, usage
from released.compare import DATA
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import optimum_gen
from optimum_gen.cli.main import main
from optimum_gen.diagnostics.tiny import tiny_model
from support.checkpoints import CHAT_TEMPLATE, SPECIAL_TOKENS


def write(name, value):
    """A line for each entry of the top two levels, so that the file is short and a search finds an entry."""

    def lines(each, depth):
        if not isinstance(each, dict) or not each or depth == 2:
            return json.dumps(each)
        rows = [f"{' ' * (depth + 1)}{json.dumps(key)}: {lines(item, depth + 1)}" for key, item in each.items()]
        return "{\n" + ",\n".join(rows) + f"\n{' ' * depth}}}"

    (DATA / name).write_text(lines(value, 0) + "\n")


def record_flags():
    scripts = Path(optimum_gen.__file__).parents[1] / "scripts"
    write(
        "flags.json", {name: interface.command_flags(name, scripts) for name in interface.COMMANDS + interface.SCRIPTS}
    )


def record_model():
    tokens = [*SPECIAL_TOKENS, *string.ascii_lowercase, "Ġ"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(usage.MODEL)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny_model("llama", vocab_size=len(tokens), **sizes).save_pretrained(usage.MODEL)


def record_job():
    """Ctrl-C comes when the first result is in the file, and the third waits in the journal for the second."""
    budgets = {"first": 2, "slow": 30, "early": 2, "last": 3}
    records = [{"id": name, "prompt": name, "max_new_tokens": budget} for name, budget in budgets.items()]
    (DATA / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert main(usage.JOB) == 0
    shutil.move("job.jsonl", DATA / "whole-job.jsonl")

    output = importlib.import_module("optimum_gen.jobs.output").OutputFile
    add = output.add

    def add_then_interrupt(self, index, result):
        add(self, index, result)
        if 0 in self and 2 in self:
            raise KeyboardInterrupt

    with mock.patch.object(output, "add", add_then_interrupt):
        assert main(usage.JOB) == 130
    shutil.copy("job.jsonl", DATA)
    journal = Path("job.jsonl.pending").read_text().replace(os.path.realpath(usage.MODEL), usage.MODEL_IN_JOURNAL)
    (DATA / "job.jsonl.pending").write_text(journal)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record_flags()
        record_model()
        record_job()
        labels = usage.timed_run()
        usage.self_check()
        for file in ("results.json", "check.json"):
            shutil.copy(file, DATA)
        usage.measure()
        shutil.copytree("hqt_output", DATA / "measurements", dirs_exist_ok=True)
        answers = {"labels": labels, "quantized": usage.quantized_logits(), "python": usage.python_answers()}
        write("answers.json", answers | {"server": usage.server_answers()})
