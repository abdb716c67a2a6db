"""The plan of real models, from their shapes alone."""

import logging
import re
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from optimum_gen import SamplingParams
from optimum_gen.cli.main import main
from optimum_gen.devices.base import Memory
from optimum_gen.engine.shapes import SlotShapes
from optimum_gen.loading.files import find_architecture
from optimum_gen.options import Options
from optimum_gen.planning.cards import CARDS
from optimum_gen.planning.fit import warn_if_too_large
from optimum_gen.planning.footprint import Layout
from optimum_gen.startup.local import open_run
from optimum_gen.startup.plan import plan_run
from support.checker import tiny_model

FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "starcoder2-3b": ("starcoder2", 30, 3072, 12288, 24, 2, 49152),
    "starcoder2-15b": ("starcoder2", 40, 6144, 24576, 48, 4, 49152),
    "llama-2-7b": ("llama", 32, 4096, 11008, 32, 32, 32000),
    "llama-3-8b": ("llama", 32, 4096, 14336, 32, 8, 128256),
    "llama-2-70b": ("llama", 80, 8192, 28672, 64, 8, 32000),
    "llama-3-70b": ("llama", 80, 8192, 28672, 64, 8, 128256),
    "mixtral-8x7b": ("mixtral", 32, 4096, 14336, 32, 8, 32000),
}
SHORT = 8
UNITS = {"GiB": 1, "MiB": 2**10, "KiB": 2**20, "B": 2**30}
# optimum-habana's test baselines: model, FP8, cards, batch, tokens in and out, tokens/s on Gaudi2 and on Gaudi3.
PUBLISHED = [
    ("starcoder2-3b", False, 1, 1, SHORT, 100, 261, 280),
    ("llama-2-7b", False, 1, 1, SHORT, 100, 141, 174),
    ("llama-2-7b", False, 1, 512, SHORT, 100, 12808, 23363),
    ("llama-3-8b", False, 1, 1, SHORT, 100, 129, 162),
    ("llama-2-70b", False, 8, 1, SHORT, 100, 64, 64),
    ("llama-3-70b", False, 8, 1, SHORT, 100, 64, 41),
    ("mixtral-8x7b", False, 1, 1, SHORT, 100, 71, 82),
    ("llama-2-7b", True, 1, 1230, 128, 128, 13153, 19132),
    ("llama-2-7b", True, 1, 81, 2048, 2048, 1943, 2868),
    ("llama-2-70b", True, 4, 3042, 128, 128, 5375, 9106),
    ("llama-2-70b", True, 4, 750, 128, 2048, 7422, 12966),
    ("llama-2-70b", True, 8, 172, 2048, 2048, 4656, 6059),
    ("mixtral-8x7b", True, 1, 1, 128, 128, 41, 115),
    ("mixtral-8x7b", True, 2, 48, 2048, 2048, 1148, 2632),
]


def config_of(model, **fields):
    model_type, *sizes = SHAPES[model]
    fields |= dict(zip(FIELDS.split(), sizes, strict=True))
    if model == "starcoder2-15b":
        fields["tie_word_embeddings"] = False
    return AutoConfig.for_model(model_type, max_position_embeddings=4096, **fields)


def plan_for(model, card="gaudi2", ranks=1, batch=1, prompt=SHORT, new=100, fp8=False):
    config, params = config_of(model), SamplingParams(max_new_tokens=new, ignore_eos=True)
    quant_config = "maxabs_quant" if fp8 else ""
    options = Options(dtype="bfloat16", use_hpu_graphs=False, batch_size=batch, quant_config=quant_config)
    return plan_run(
        config, *find_architecture(config), options, params, card=CARDS[card], ranks=ranks, prompt_tokens=prompt
    )


@pytest.mark.parametrize(("model", "fp8", "ranks", "batch", "prompt", "new", "gaudi2", "gaudi3"), PUBLISHED)
def test_published_runs_fit_and_lie_below_the_ceiling(model, fp8, ranks, batch, prompt, new, gaudi2, gaudi3):
    for card, measured in (("gaudi2", gaudi2), ("gaudi3", gaudi3)):
        plan = plan_for(model, card, ranks, batch, prompt, new, fp8)
        assert plan.tokens_per_second() > measured
        assert plan.largest_batch() >= batch


def test_the_ceiling_is_what_the_arithmetic_gives():
    parameters, embedding = 6_738_415_616, 32000 * 4096
    plan = plan_for("llama-2-7b")
    assert plan.footprints[0].weights == 2 * parameters
    cache = 2 * 32 * 4096 * 2 * (SHORT + 50)
    assert plan.decode().seconds == pytest.approx((2 * (parameters - embedding) + cache) / 2.46e12)
    prefill = plan_for("llama-2-7b", batch=4, prompt=1000).prefill()
    products = 1000 * (parameters - 2 * embedding - 65 * 4096) + embedding + 32 * 2 * 4096 * sum(range(1001))
    assert (prefill.limit, prefill.seconds) == ("FLOPs", pytest.approx(2 * 4 * products / 432e12))


def test_the_largest_batch_is_the_last_with_headroom():
    largest = plan_for("llama-2-7b").largest_batch()
    fits, too_large = (plan_for("llama-2-7b", batch=batch) for batch in (largest, largest + 1))
    assert fits.headroom(fits.footprints[0]) >= 0 > too_large.headroom(too_large.footprints[0])


def test_llama_70b_fits_one_gaudi_2_only_in_fp8():
    plan = plan_for("llama-2-70b", fp8=True)
    [own] = plan.footprints
    assert plan.largest_batch() > 100 and plan_for("llama-2-70b").largest_batch() == 0
    assert own.weights_while_loading - own.weights == 2 * 2 * 32000 * 8192  # the output head, twice in bfloat16


def test_the_command_needs_only_the_config(tmp_path, capsys):
    config_of("starcoder2-15b").save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("damaged")
    flags = "--card gaudi2 --world_size 8 --bf16 --bucket_size 128 --bucket_internal --max_new_tokens 200"
    assert main(["plan", str(tmp_path), *flags.split()]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "The language model has 15,957,889,024 parameters." in lines
    assert "Batch 1, 128 tokens in and 200 out, in bfloat16." in lines
    assert any(line.startswith("7 42-47 3 ") and " 7.50 MiB " in line for line in lines)
    assert "Graphs that warm-up builds on each card: 3" in lines and "decode 1 x 1, attending 384 of 384" in lines
    assert any(line.startswith("Ceiling") for line in lines)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--world_size 25", "too few for 25 ranks"),
        ("--max_input_tokens 4000", "context holds 4096"),
        ("--max_length 64", "max_length is 64"),
        ("--warm_up_scoring", "Add --server"),
        ("--batch_size 1000 --num_beams 100", "65536"),
        ("--card gaudi9", "invalid choice"),
        ("--device cpu", "Drop --device"),
        ("--quant_config nonesuch", "neither a file nor a built-in name"),
    ],
)
def test_bad_input_is_refused(tmp_path, capsys, flags, expected):
    config_of("starcoder2-3b").save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), *flags.split()]) == 2
    assert expected in capsys.readouterr().err


def plan_small_tensors(startup):
    source = startup.source
    return (
        Layout(source.config, source.family, source.architecture, startup.options, None)
        .footprint(0, 1)
        .small_tensors(SlotShapes(max_rows=1, prefill_chunk=1), [])
    )


def planned_server(folder, capsys, model, *flags):
    """The lines of `plan --server`, and rank 0's GiB of graphs and of headroom."""
    config_of(model).save_pretrained(folder)
    assert main(["plan", str(folder), "--server", "--use_hpu_graphs", "--bf16", *flags]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    row = next(line for line in lines if line.startswith("0 0-"))
    *_, graphs, _, headroom = (float(size) / UNITS[unit] for size, unit in re.findall(r"(\S+) (\w?i?B)\b", row))
    return lines, graphs, headroom


@pytest.mark.parametrize(("model", "ranks", "batch"), [("starcoder2-15b", 1, 128), ("llama-3-70b", 4, 64)])
def test_the_default_server_fits(tmp_path, capsys, model, ranks, batch):
    lines, graphs, headroom = planned_server(tmp_path, capsys, model, "--world_size", str(ranks), "--verbose")
    assert any(line.startswith(f"Batch {batch},") for line in lines)
    assert not any("does not fit" in line for line in lines)
    assert graphs > 0 and headroom > 9.5  # a tenth of the card is kept for activations
    assert any(line.startswith("prefill 1 x 2048") for line in lines) == (ranks == 1)
    assert any(line.startswith("Shapes that run uncaptured") for line in lines) == (ranks > 1)


@pytest.mark.parametrize(
    ("flags", "length"), [([], 131072), (["--cache_tokens", "8192"], 8192), (["--bucket_internal"], 4096)]
)
def test_a_server_takes_as_much_of_a_long_context_as_its_pool_holds(tmp_path, capsys, flags, length):
    config = config_of("llama-3-8b")
    config.max_position_embeddings = 131072
    config.save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--server", "--bf16", *flags]) == 0
    assert f"any prompt within {length} tokens" in capsys.readouterr().out


def test_a_server_has_slots_when_its_flags_mean_them(tmp_path, capsys):
    for flag in ("--reuse_cache", "--bucket_internal"):
        assert "The cache holds 8 x 4096 positions." in planned_server(tmp_path, capsys, "starcoder2-3b", flag)[0]


def test_a_large_servers_pool_is_what_memory_leaves(tmp_path, capsys):
    lines, _, headroom = planned_server(tmp_path, capsys, "llama-2-7b", "--batch_size", "256")
    [pool, largest] = (re.search(r": (\d+) tokens, or", line)[1] for line in lines if "sequences of 228" in line)
    [gathered] = (float(line.split()[-2]) for line in lines if "a step gathers" in line)
    assert pool == largest and headroom - gathered == pytest.approx(9.6, abs=0.2)
    lines, _, _ = planned_server(tmp_path, capsys, "llama-3-70b")
    assert any(line.startswith("This run does not fit. The weights need 131.") for line in lines)


def test_a_servers_graphs_follow_its_flags(tmp_path, capsys):
    def graphs(*flags):
        return planned_server(tmp_path, capsys, "llama-3-8b", "--world_size", "2", *flags)[1]

    assert graphs("--warm_up_scoring") > graphs() > graphs("--limit_hpu_graphs") > graphs("--torch_compile") == 0


def test_graphs_that_cannot_fit_are_announced(caplog):
    config, memory = config_of("llama-3-70b"), 40 * 2**30  # its weights and cache take 35.4 GiB a card
    family, architecture = find_architecture(config)

    def warning(**flags):
        caplog.clear()
        device = SimpleNamespace(
            name="hpu",
            dtype=None,
            cache_dtype=None,
            captures=True,
            default_prefill_chunk=2048,
            memory=lambda: Memory(0, 0, memory),
        )
        startup = SimpleNamespace(
            options=Options(
                dtype="bfloat16", use_hpu_graphs=True, batch_size=8, max_length=4096, bucket_size=128, **flags
            ),
            device=device,
            group=SimpleNamespace(rank=0, size=4),
            source=SimpleNamespace(
                config=config, family=family, architecture=architecture, held_adapters=(), vision=None
            ),
            fp8=None,
            assistant=None,
        )
        with caplog.at_level(logging.WARNING):
            warn_if_too_large(startup, None)
        return caplog.text

    assert re.search(r"GiB of graphs, need .* add --limit_hpu_graphs", warning())
    assert not warning(limit_hpu_graphs=True)


def test_a_run_that_cannot_fit_is_announced(caplog):
    model = tiny_model("llama")
    weights, startup = (
        sum(each.nbytes for each in model.parameters()),
        open_run(Options(device="cpu", use_hpu_graphs=False), model),
    )
    cache, logits = 2 * 2 * 16 * 4 * 128, 131 * (5 + 2 * 9) + plan_small_tensors(startup)

    def warning(memory, longest):
        caplog.clear()
        startup.device.memory = lambda: Memory(0, 0, memory)
        with caplog.at_level(logging.WARNING):
            warn_if_too_large(startup, longest)
        return caplog.text

    assert not warning(weights + cache + logits, 100) and not warning(weights + logits, None)
    assert "a cache of 1 x 128 need" in warning(weights + cache + logits - 1, 100)
    assert "The weights need" in warning(weights - 1, None)
