"""Generates with this product on the stand-in, and prints what tests/standin/optimum_habana_peer.py prints.

PYTHONPATH=tests/gaudi_standin python our_counts.py CHECKPOINT --prompt_ids 5 6 7 [--use_flash_attention]
"""

import argparse
import itertools
import json
import statistics

from optimum_gen import SamplingParams
from support.plain import Generator


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint")
    parser.add_argument("--prompt_ids", type=int, nargs="+", required=True)
    parser.add_argument("--use_flash_attention", action="store_true")
    arguments = parser.parse_args()
    options = {"bucket_size": 32, "bucket_internal": True, "use_flash_attention": arguments.use_flash_attention}
    generator = Generator.from_pretrained(arguments.checkpoint, device="hpu", use_hpu_graphs=True, **options)
    from gaudi_standin import stats

    requests = generator.processor.requests([arguments.prompt_ids], SamplingParams(max_new_tokens=128))
    ops_after_each_step, outputs = [], {}
    with stats.counting() as counts:
        for step in generator.steps(requests):
            ops_after_each_step.append(stats.snapshot()["ops"])
            outputs.update(step)
    [completion] = outputs[0].unwrap()
    ops_per_step = statistics.median_low(after - before for before, after in itertools.pairwise(ops_after_each_step))
    print(json.dumps({"tokens": completion.token_ids, **counts, "ops_per_decode_step": ops_per_step}))


if __name__ == "__main__":
    main()
