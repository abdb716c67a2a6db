"""Release 70386aa's flags, and the names that the manual shows."""

import pkgutil
from pathlib import Path

import pytest
from released import interface
from released.compare import assert_kept, breaks, stored

from optimum_gen import Generator, SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model

FLAGS = stored("flags.json")
SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
METHODS = ("from_pretrained", "generate", "stream", "chat", "stream_chat", "score", "warm_up", "save_measurements")
PROPERTIES = ("aio", "graphs_built", "past_key_values")
DOCUMENTED = {
    "optimum_gen": [
        *("Completion", "Delta", "GenerationError", "InputError", "Reply", "SamplingParams", "Score", "ToolCall"),
        *(f"Generator.{name}" for name in METHODS + PROPERTIES),
    ],
    "optimum_gen.cache.specs": ["StateSpec"],
    "optimum_gen.cli.main": ["main"],
    "optimum_gen.diagnostics.tiny": ["tiny_model", "tiny_variants"],
    "optimum_gen.evaluation": ["OptimumGenLM"],
    "optimum_gen.model.config_fields": ["partial_rope"],
    "optimum_gen.model.family": ["AttentionKind", "Family", "Mixture"],
    "optimum_gen.models.llama": ["FAMILY"],
    "optimum_gen.parallel.join": ["join"],
    "optimum_gen.parallel.plan": ["WIDTH", "by_input", "by_output"],
}

# Defaults that changed on purpose. Unset, attention is now fused for prompts on Gaudi, which changes no answer.
for flags in (command["flags"] for command in FLAGS.values()):
    for flag in flags.keys() & {"--use_flash_attention", "--attn_implementation"}:
        flags[flag]["default"] = "None"
# Unset, the fast path is now on, except in optimum-habana's scripts.
for name in ("generate", "serve", "calibrate", "plan", "run_server.py"):
    FLAGS[name]["flags"]["--use_hpu_graphs"]["default"] = "None"
# Unset, these now come from the checkpoint, except in run_generation.py. In run_lm_eval.py they have no effect.
for name in ("generate", "plan", "run_lm_eval.py"):
    for flag in ("--max_new_tokens", "--num_beams"):
        FLAGS[name]["flags"][flag]["default"] = "None"
FLAGS["generate"]["flags"]["--batch_size"]["default"] = "None"  # a job now batches
# Unset, a server's batch is now what fits on a card. As in vLLM, it takes several names, which MODEL may follow.
for name in ("serve", "run_server.py"):
    FLAGS[name]["flags"]["--batch_size"]["default"] = "None"
    FLAGS[name]["flags"]["--served_model_name"]["takes"] = "+"
# Unset, prompt lookup now runs on a CPU while it pays, except in optimum-habana's scripts. It changes no answer.
for command in FLAGS.values():
    if "--prompt_lookup_num_tokens" in command["flags"]:
        command["flags"]["--prompt_lookup_num_tokens"]["default"] = "None"
# A server still keeps its cache. Given, this flag now tells it to do so without pages.
for command in FLAGS.values():
    if command["flags"].get("--reuse_cache", {}).get("default") == "True":
        command["flags"]["--reuse_cache"]["default"] = "False"


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    assert_kept(FLAGS[command], interface.command_flags(command, SCRIPTS))


@pytest.mark.parametrize("module", DOCUMENTED)
def test_a_name_that_the_manual_shows_can_be_imported(module):
    for name in DOCUMENTED[module]:
        assert pkgutil.resolve_name(f"{module}:{name}") is not None


def test_a_generator_keeps_the_attributes_that_the_manual_shows():
    generator = Generator(tiny_model("mixtral"), device="cpu", use_hpu_graphs=False, count_expert_load=True)
    generator.generate([[5, 9, 3]], SamplingParams(max_new_tokens=2, ignore_eos=True))
    assert generator.session.stats().decode_steps == 1
    assert len(generator.engine.decoder.expert_load()) > 0


@pytest.mark.parametrize(("keys", "is_break"), [("abc", False), ("acb", True), ("ba", True), ("a", True)])
def test_only_a_key_at_the_end_of_a_stored_record_may_be_new(keys, is_break):
    assert bool(list(breaks(dict.fromkeys("ab"), dict.fromkeys(keys), ordered=True))) == is_break
