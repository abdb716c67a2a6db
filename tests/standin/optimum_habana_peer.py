"""Generates with real optimum-habana on the stand-in, and prints its tokens and counters as one JSON object.

    python tests/standin/optimum_habana_peer.py CHECKPOINT --prompt_ids 5 6 7 --max_new_tokens 128 --bucket_size 32

It needs optimum-habana 1.21.2, and so transformers 4.55. It sets up the stand-in itself.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import sys
import types
from pathlib import Path

STAND_IN = Path(__file__).resolve().parents[1] / "gaudi_standin"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--prompt_ids", type=int, nargs="+", required=True)
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--bucket_size", type=int, default=32)
    parser.add_argument("--use_flash_attention", action="store_true")
    parser.add_argument("--no_reuse_cache", dest="reuse_cache", action="store_false")
    return parser.parse_args()


def start_optimum_habana():
    sys.path.insert(0, str(STAND_IN))
    # On import it looks for the bridge's version in the output of `pip list`.
    os.environ["PYTHONPATH"] = str(STAND_IN)
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    os.environ.update(PT_HPU_LAZY_MODE="1", PIP_DISABLE_PIP_VERSION_CHECK="1")
    import habana_frameworks.torch.core  # noqa: F401
    import optimum.habana  # noqa: F401

    # One vision tokenizer imports torchvision, which is not among its declared dependencies.
    sys.modules.setdefault("torchvision", types.SimpleNamespace(transforms=None))
    from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

    adapt_transformers_to_gaudi()


def generate(arguments):
    import torch
    from gaudi_standin import stats
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(arguments.checkpoint, torch_dtype=torch.float32)
    torch.hpu.wrap_in_hpu_graph(model.eval().to("hpu"))
    ops_before_each_step = []
    model.register_forward_pre_hook(lambda *_: ops_before_each_step.append(stats.snapshot()["ops"]))

    config = model.generation_config
    eos_ids = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    config.update(
        max_new_tokens=arguments.max_new_tokens,
        do_sample=False,
        use_cache=True,
        pad_token_id=(eos_ids[0] or 0) if config.pad_token_id is None else config.pad_token_id,
        static_shapes=True,
        ignore_eos=False,
        trim_logits=True,
        bucket_size=arguments.bucket_size,
        bucket_internal=True,
        reuse_cache=arguments.reuse_cache,
        use_flash_attention=arguments.use_flash_attention,
    )
    prompt = torch.tensor([arguments.prompt_ids]).to("hpu")
    with stats.counting() as counts:
        output = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), generation_config=config, lazy_mode=True, hpu_graphs=True
        )

    tokens = output[0].tolist()[len(arguments.prompt_ids) :][: arguments.max_new_tokens]
    end = next((index + 1 for index, token in enumerate(tokens) if token in eos_ids), len(tokens))
    decode_steps = [after - before for before, after in itertools.pairwise(ops_before_each_step[1:])]
    ops_per_step = statistics.median_low(decode_steps) if decode_steps else None
    return {"tokens": tokens[:end], **counts, "ops_per_decode_step": ops_per_step}


def main():
    arguments = parse_arguments()
    with contextlib.redirect_stdout(sys.stderr):  # optimum-habana prints as it imports
        start_optimum_habana()
        report = generate(arguments)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
