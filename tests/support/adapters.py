"""Random LoRA adapters written without peft, and the check of a batch that mixes them."""

import copy
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from optimum_gen import SamplingParams
from optimum_gen.diagnostics.verify import record_logits
from support.checker import TOLERANCE, plain_logits, random_prompts
from support.plain import Generator

MERGED_ONLY = (".gate", ".gate.wg", ".kv_b_proj")


def write_adapter(model, folder, rank, wants=lambda path: True, size=0.1):
    """On each layer that `wants` names, if it can share a batch and is not tied. Returns the model with it in."""
    merged, tensors, random = copy.deepcopy(model), {}, torch.Generator().manual_seed(rank)
    head = merged.get_output_embeddings().weight
    for path, module in merged.named_modules():
        if (
            not isinstance(module, nn.Linear | nn.Embedding | Conv1D)
            or ".experts." in path
            or path.endswith(MERGED_ONLY)
        ):
            continue
        if (
            wants(path)
            and ".router" not in path
            and not (module.weight is head is merged.get_input_embeddings().weight)
        ):
            weight = module.weight.data if isinstance(module, nn.Linear) else module.weight.data.T
            down, up = (size * torch.randn(n, generator=random) for n in ((rank, weight.shape[1]), (len(weight), rank)))
            weight += 2 * up @ down
            tensors |= {f"base_model.model.{path}.lora_{n}.weight": each for n, each in (("A", down), ("B", up))}
    Path(folder).mkdir()
    save_file(tensors, Path(folder, "adapter_model.safetensors"))
    Path(folder, "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 2 * rank}))
    return merged


def with_adapters(model, **options):
    """A generator with two adapters, of which one leaves out the first layer, and each name's reference."""
    with tempfile.TemporaryDirectory() as root:
        folders = {name: Path(root, name) for name in ("wide", "late")}
        references = {None: model, "wide": write_adapter(model, folders["wide"], 5)}
        references["late"] = write_adapter(model, folders["late"], 2, lambda path: ".1." in path)
        return Generator(model, adapters=folders, **{"batch_size": 3} | options), references


def mixed_job(references, lengths=(5, 9, 3, 7), new_tokens=3):
    names = [[*references][row % len(references)] for row in range(len(lengths))]
    each = [SamplingParams(max_new_tokens=new_tokens, ignore_eos=True, adapter=name) for name in names]
    return random_prompts(lengths), each


def check_mixed(generator, references, job=None):
    requests = generator.processor.requests(*job or mixed_job(references))
    recordings = record_logits(generator, requests)
    for request, (completion, logits) in zip(requests, recordings, strict=True):
        expected = plain_logits(references[request.adapter], completion.prompt_token_ids, completion.token_ids)
        torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)
        assert completion.token_ids == expected.argmax(-1).tolist()
        if request.adapter is not None:
            base = plain_logits(references[None], completion.prompt_token_ids, completion.token_ids)
            assert (base - expected).abs().max() > 0.01, "the adapter must matter"
    return [completion for completion, _ in recordings]
