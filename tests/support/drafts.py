"""Tiny models with something to draft for them, and a record of what was drafted."""

import functools
import json
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from optimum_gen.diagnostics.tiny import tiny_model

CONSTANT = {"num_assistant_tokens_schedule": "constant"}


@functools.cache
def pair(layers=2, sway=0.3, vocab_size=6):
    """A model, and its first layer as a draft model. `sway` scales what the other layers add."""
    model = tiny_model("llama", vocab_size=vocab_size, num_hidden_layers=layers)
    draft = tiny_model("llama", vocab_size=vocab_size, num_hidden_layers=1)
    draft.load_state_dict(model.state_dict(), strict=False)
    for layer in model.model.layers[1:]:
        layer.self_attn.o_proj.weight *= sway
        layer.mlp.down_proj.weight *= sway
    return model, draft


def save_with_head(folder, model_type, layers=2, **fields):
    """Writes the head as real checkpoints hold it. Returns a model whose last layer is the head's, and the rest."""
    longer = tiny_model(model_type, num_hidden_layers=layers + 1, **{"vocab_size": 6} | fields)
    with mock.patch("torch.distributed.is_initialized", return_value=False):  # or only rank 0 would write
        longer.save_pretrained(folder)
    width, random = longer.config.hidden_size, torch.Generator().manual_seed(1)
    own = {
        f"{name}.weight": 1 + torch.randn(width, generator=random) / 5
        for name in ("enorm", "hnorm", "shared_head.norm")
    }
    own["eh_proj.weight"] = torch.randn(width, 2 * width, generator=random) * width**-0.5
    tensors = load_file(folder / "model.safetensors")
    copies = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
    for name, tensor in (own | {name: tensors[source].clone() for name, source in copies.items()}).items():
        tensors[f"model.layers.{layers}.{name}"] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    for name in config.keys() & {"layer_types", "mlp_layer_types", "indexer_types"}:
        del config[name][layers:]
    (folder / "config.json").write_text(
        json.dumps(config | {"num_hidden_layers": layers, "num_nextn_predict_layers": 1})
    )
    return longer, own


def record_drafts(generator):
    """Returns a function that lists each drafted token's text so far, its place in its draft, and its logits."""
    proposer, records = generator.engine.proposer, []
    run = proposer.runner.run

    def run_and_record(batch):
        results = run(batch)
        logits = proposer.runner.last_logits(batch) if batch.picks else None
        for row, guess in batch.picks.items():
            records.append((guess, guess.num_sampled, guess.num_sampled - guess._start, logits[row]))
        return results

    proposer.runner.run = run_and_record
    return lambda: [(guess.prompt + guess.token_ids[:picked], *rest) for guess, picked, *rest in records]
