"""Every RoPE scaling that the installed transformers has."""

import pytest
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from optimum_gen import InputError
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.model.config_fields import read_rope
from support.checker import check_generator
from support.plain import Generator

TRAINED = 16
STRETCHED = {"max_position_embeddings": 64}
ORIGINAL = {"original_max_position_embeddings": TRAINED}
SCALINGS = {
    "linear": ({"factor": 4.0}, {"max_position_embeddings": TRAINED}),
    "dynamic": ({"factor": 4.0}, {"max_position_embeddings": TRAINED}),
    "yarn": ({"factor": 4.0, **ORIGINAL}, STRETCHED),
    "llama3": ({"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}, STRETCHED),
    "longrope": (
        {"factor": 4.0, "short_factor": [1.0, 1.1, 1.3, 1.6], "long_factor": [1.5, 2.0, 4.0, 8.0], **ORIGINAL},
        STRETCHED | ORIGINAL,
    ),
    "proportional": ({"factor": 2.0, "partial_rotary_factor": 0.5}, STRETCHED),
}
# Rows that stay below the trained length, cross it, start on it and start beyond it, side by side.
CALLS = (((3, 13, 16, 17, 30), 6), ((5,), 3))


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 4, "bucket_size": 8, "prefill_chunk": 8}, {"batch_size": 5, "use_hpu_graphs": True}],
    ids=["chunks", "tuned"],
)
@pytest.mark.parametrize("scaling", sorted(set(ROPE_INIT_FUNCTIONS) - {"default"}))
def test_scaling_matches_transformers(scaling, options):
    parameters, fields = SCALINGS[scaling]
    model = tiny_model("llama", rope_scaling={"rope_type": scaling, **parameters}, **fields)
    assert read_rope(model.config) != read_rope(tiny_model("llama").config)
    check_generator(Generator(model, device="cpu", **options), model, CALLS)


@pytest.mark.parametrize("model_type", ["gpt_neox", "phi"])
def test_scaling_applies_to_a_partial_rotation(model_type):
    model = tiny_model(model_type, rope_scaling={"rope_type": "linear", "factor": 4.0})
    check_generator(Generator(model, device="cpu", batch_size=5), model, CALLS)


def test_an_unknown_scaling_is_refused_by_name():
    with pytest.raises(InputError, match="spiral"):
        read_rope(tiny_model("llama").config, {"rope_type": "spiral", "rope_theta": 10000.0})
