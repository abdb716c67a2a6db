"""Wrote data/81ad12a, with that release installed: `PYTHONPATH=tests python -P tests/released/record_81ad12a.py`.

The files are never written again. A test that fails on them has found a break.
"""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
from released import usage
from released.compare import DATA
from released.stored_files import JOBS, STORED, job_command, saved_answers

from optimum_gen.cli.main import main
from optimum_gen.jobs.output import OutputFile


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


PROMPTS = [
    {"prompt": "first"},
    {"prompt": "second", "max_tokens": 2},
    {"prompt": "scored", "max_new_tokens": 4, "logprobs": True},
    {"prompt": "sampled", "max_new_tokens": 12, "do_sample": True},
    {"prompt": "last"},
]
CHATS = [chat("first", max_tokens=2), chat("slow"), chat("early", max_tokens=2), chat("last", logprobs=True)]
CALLS = [
    {"custom_id": text, "method": "POST", "url": "/v1/completions", "body": {"prompt": text}}
    for text in ("first", "second", "third", "last")
]


def record_model():
    """It is stored in bfloat16 and has settings that the release's jobs did not apply."""
    shutil.copytree(usage.MODEL, "model")
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16)
    model.generation_config.update(
        do_sample=True, top_k=2, suppress_tokens=[2], temperature=0.3, repetition_penalty=1.2
    )
    model.generation_config.update(num_beams=2, stop_strings=["q"], forced_eos_token_id=4)
    model.save_pretrained("model")
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained("adapter")
    Path("adapter/README.md").unlink()


def record_job(name, records):
    """The first record is a finished job. The others are added, and Ctrl-C comes once the third has its result."""
    folder = Path(name)
    folder.mkdir()
    lines = [json.dumps(record) + "\n" for record in records]
    (folder / "prompts.jsonl").write_text(lines[0])
    assert main(job_command(name)) == 0
    (folder / "prompts.jsonl").write_text("".join(lines))
    add = OutputFile.add

    def add_then_interrupt(self, index, result):
        add(self, index, result)
        if index == (2 if name == "chats" else 1):
            raise KeyboardInterrupt

    with mock.patch.object(OutputFile, "add", add_then_interrupt):
        assert main([*job_command(name), "--resume"]) == 130
    assert main([*job_command(name), "--output_file", "whole.jsonl"]) == 0
    Path("whole.jsonl.origin").unlink()
    shutil.move("whole.jsonl", folder)
    for file in folder.glob("results.jsonl.*"):
        file.write_text(file.read_text().replace(os.path.realpath("model"), usage.MODEL_IN_JOURNAL))


def record_saved_checkpoints():
    flags = "--device cpu --quantize int8 --no_perplexity --output_dir int8"
    assert main(["quantize", str(usage.MODEL), *flags.split()]) == 0
    shutil.copytree(DATA / "measurements", "hqt_output")
    flags = "--device cpu --quant_config maxabs_quant --save_quantized_model_with_inc --saved_model_path fp8"
    assert main(["generate", str(usage.MODEL), *flags.split(), "--max_new_tokens", "1", "--n_iterations", "1"]) == 0
    shutil.rmtree("hqt_output")
    answers = {kind: saved_answers(kind) for kind in ("int8", "fp8")}
    Path("answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record_model()
        for name in JOBS:
            record_job(name, {"chats": CHATS, "calls": CALLS}.get(name, PROMPTS))
        record_saved_checkpoints()
        shutil.copytree(".", STORED)
