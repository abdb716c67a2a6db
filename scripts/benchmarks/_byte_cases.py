"""The cases of the gaudi_bytes section. Each gives figures by name, of which the first is its headline."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from benchmarks._metered_runs import Amounts, Traffic, decode, prefill, prompt_lengths, whole_model
from benchmarks._real_sizes import MODELS
from optimum_gen.devices.hpu.clearances import CLAMPED_MXFP4_EXPERTS

GB = 1e9
LEAST_PARTS = ("least_weights", "least_cache", "least_states")


class Result(NamedTuple):
    figures: dict[str, float]
    amounts: Amounts


def total(amounts: Amounts, *counters: str) -> float:
    return sum(amount for (counter, _), amount in amounts.items() if counter in counters)


def step_bytes(traffic: Traffic) -> Result:
    amounts = whole_model(decode, traffic)
    least = total(amounts, *LEAST_PARTS)
    figures = {
        "bytes / least": total(amounts, "bytes_heavy") / least,
        "unfused bytes / least": total(amounts, "bytes_all") / least,
        "least GB": least / GB,
        "rows decoded": total(amounts, "rows"),
    }
    if traffic.model.ranks > 1:
        figures["collectives' GB"] = total(amounts, "collective_bytes") / GB
    return Result(figures, amounts)


def _part_of_step(amounts: Amounts, part: str) -> dict[str, float]:
    """Whatever a step moves beyond the least for its other parts is put down to this one."""
    least = total(amounts, part)
    others = total(amounts, *LEAST_PARTS) - least
    return {
        "bytes / least": (total(amounts, "bytes_heavy") - others) / least,
        "unfused bytes / least": (total(amounts, "bytes_all") - others) / least,
        "least GB": least / GB,
    }


def cache_bytes(traffic: Traffic) -> Result:
    amounts = whole_model(decode, traffic)
    held = total(amounts, "cache_held") / total(amounts, "least_cache")
    return Result(_part_of_step(amounts, "least_cache") | {"held / least": held}, amounts)


def state_bytes(traffic: Traffic) -> Result:
    amounts = whole_model(decode, traffic)
    return Result(_part_of_step(amounts, "least_states"), amounts)


def sampler_bytes(traffic: Traffic) -> Result:
    """What sampling adds to a greedy step. Its passes are reductions, which only the unfused count sees."""
    sampled, greedy = (whole_model(decode, each) for each in (traffic, replace(traffic, sampling={})))
    added = defaultdict(float, {key: amount - greedy[key] for key, amount in sampled.items()})
    figures = {
        "unfused bytes / the logits'": total(added, "bytes_all") / total(sampled, "least_logits"),
        "unfused GB": total(added, "bytes_all") / GB,
        "ops": total(added, "ops"),
    }
    return Result(figures, added)


def prompt_flops(traffic: Traffic) -> Result:
    amounts = whole_model(prefill, traffic)
    ratios = {
        length: amounts[f"flops_at_{length}", ""] / amounts[f"least_at_{length}", ""]
        for length in prompt_lengths(traffic.context)
    }
    worst = max(ratios, key=ratios.__getitem__)
    figures = {"worst FLOPs / least": ratios[worst], "mean FLOPs / least": statistics.mean(ratios.values())}
    return Result(figures | {"worst length": worst}, amounts)


def step_ops(traffic: Traffic) -> Result:
    amounts = whole_model(decode, traffic)
    return Result({"device ops": total(amounts, "ops")}, amounts)


_TOP_P = {"do_sample": True, "top_p": 0.9, "top_k": 0, "seed": 0}
CASES: dict[str, tuple[Callable[[Traffic], Result], Traffic]] = {
    "llama": (step_bytes, Traffic(MODELS["llama-3.1-8b"], churns=True)),
    "llama_shared": (step_bytes, Traffic(MODELS["llama-3.1-8b"], churns=True, shared=1536)),
    "qwen_fp8_1": (step_bytes, Traffic(MODELS["qwen3-30b-a3b-fp8"], rows=1)),
    "qwen_fp8_64": (step_bytes, Traffic(MODELS["qwen3-30b-a3b-fp8"])),
    "deepseek_fp8": (step_bytes, Traffic(MODELS["deepseek-v3-fp8"])),
    "gpt_oss": (step_bytes, Traffic(MODELS["gpt-oss-120b"], rows=1)),
    "gpt_oss_checked": (step_bytes, Traffic(MODELS["gpt-oss-120b"], rows=1, cleared=CLAMPED_MXFP4_EXPERTS)),
    "gemma_cache": (cache_bytes, Traffic(MODELS["gemma-3-27b"], rows=8, context=8192)),
    "prompt": (prompt_flops, Traffic(MODELS["llama-3.1-8b"], rows=1)),
    "ops": (step_ops, Traffic(MODELS["llama-two-layers"], rows=8, context=476)),
    "top_p": (sampler_bytes, Traffic(MODELS["llama-two-layers"], context=128, sampling=_TOP_P)),
    "delta_net": (state_bytes, Traffic(MODELS["qwen3.5-27b"], context=32)),
}


def by_op(amounts: Amounts) -> str:
    """A table with the costliest ops first."""
    counters = ("bytes_heavy", "bytes_all", "flops", "collective_bytes")
    rows = {op: [amounts.get((counter, op), 0) / GB for counter in counters] for _, op in amounts if op}
    lines = [f"{'op':<44}" + "".join(f"{title:>15}" for title in ("heavy GB", "unfused GB", "GFLOP", "collective GB"))]
    for op, row in sorted(rows.items(), key=lambda item: item[1], reverse=True):
        if max(row) >= 0.001:
            lines.append(f"{op:<44}" + "".join(f"{amount:>15.3f}" for amount in row))
    return "\n".join(lines)
