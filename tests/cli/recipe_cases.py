"""Runs optimum-habana's recipes on the stand-in, with tiny models, few tokens and at most two cards."""

import contextlib
import functools
import io
import json
import os
import shlex
import tempfile
from pathlib import Path
from unittest import mock
from urllib.parse import urlparse
from urllib.request import url2pathname

from cli.recipes import EVAL, RECIPES, runnable

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
IS_COMPILED = os.environ["PT_HPU_LAZY_MODE"] == "0"

import habana_frameworks.torch.distributed.hccl  # noqa: E402, F401
import torch.distributed as dist  # noqa: E402
from evaluation.local_tasks import write_tasks  # noqa: E402

from optimum_gen.cli.main import run  # noqa: E402
from support import quantized  # noqa: E402
from support.adapters import write_adapter  # noqa: E402
from support.checkpoints import ROOT, byte_tokenizer, save_tiny  # noqa: E402

if RANKS > 1:
    dist.init_process_group("hccl", os.environ["INIT_METHOD"], rank=RANK, world_size=RANKS)
    HOME = Path(url2pathname(urlparse(os.environ["INIT_METHOD"]).path)).parent
else:
    HOME = Path((KEPT := tempfile.TemporaryDirectory()).name)

SMALLER = "--max_new_tokens 2 --warmup 1 --n_iterations 1"
LOCAL_TASK = "--tasks local_choice --include_path . --limit 1"


def write_files(model):
    model_type, _, layout = model.partition("/")
    layers = {"num_hidden_layers": 2 if model_type == "deepseek_v3" else 1}  # its first layer has no experts
    if layout:
        tokenizer = byte_tokenizer()
        sizes = {"moe_intermediate_size": 256, "num_key_value_heads": 4} if model_type == "deepseek_v3" else {}
        quantized.write(Path("model"), layout, model_type, vocab_size=len(tokenizer), **layers, **sizes)
        tokenizer.save_pretrained("model")
    elif (weights := save_tiny("model", model_type, **layers)).config.model_type == "llama":
        write_adapter(weights, "adapter", 2)
    Path("news.jsonl").write_text('{"title": "a", "content": "The ferry left."}\n')
    Path("quantization_config").symlink_to(ROOT / "quantization_config")
    write_tasks(Path.cwd(), sentences=0)


def follow(recipe):
    arguments = shlex.split(f"--model_name_or_path model {recipe.flags}")
    arguments += (LOCAL_TASK if recipe.script == EVAL else f"{SMALLER} --output_dir out").split()
    if "--batch_size" in arguments and int(arguments[arguments.index("--batch_size") + 1]) > 2:
        arguments += ["--batch_size", "2"]
    variables = {"QUANT_CONFIG": f"./quantization_config/{recipe.quant_config}.json"} if recipe.quant_config else {}
    with (
        mock.patch.dict(os.environ, variables),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = run(recipe.script, arguments)
    if recipe.needs_one_card:
        assert status == 2 and "needs one card" in err.getvalue()
        return
    assert status == 0, err.getvalue()
    if RANK == 0:
        assert ("local_choice" if recipe.script == EVAL else "Throughput (including tokenization)") in out.getvalue()
        doing = "measuring" if "measure" in recipe.quant_config else "quantized"
        assert (f"FP8: {doing}" in err.getvalue()) == bool(recipe.quant_config), err.getvalue()
        assert "matches no module" not in err.getvalue()
        if recipe.script != EVAL and "--dataset_name" not in arguments:
            completions = json.loads(Path("out/results.json").read_text())["completions"]
            assert {len(each["token_ids"]) for each in completions} == {2}


def follow_all(name):
    (HOME / name).mkdir(exist_ok=True)
    os.chdir(HOME / name)
    if RANK == 0:
        write_files(RECIPES[name][0].model)
    for recipe in RECIPES[name]:
        if RANKS > 1:
            dist.barrier()
        follow(recipe)


globals().update({f"case_{name}": functools.partial(follow_all, name) for name in runnable(RANKS > 1, IS_COMPILED)})
