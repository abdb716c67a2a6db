"""What the "Ready" line says of each kind of run."""

import pytest

from optimum_gen import Generator
from optimum_gen.cli import model_flags, serve
from optimum_gen.server.run_summary import describe_run
from support.checkpoints import save_tiny
from support.pooling import add_modules, save_model


def summary_of(folder, *flags):
    args = serve.parse([str(folder), "--device", "cpu", "--enforce-eager", "--max-model-len", "40", *flags])
    startup = model_flags.start(args, serve.read_options(args))
    return describe_run(startup, Generator.from_startup(startup).session.stats())


@pytest.mark.parametrize(
    ("flags", "cache"),
    [
        ([], "KV cache pool 512 tokens in pages of 32"),
        (["--cache_tokens", "1K"], "KV cache pool 1024 tokens in pages of 32"),
        (["--bucket_internal"], "no KV cache pool"),
    ],
)
def test_a_generating_model(tmp_path, flags, cache):
    save_tiny(tmp_path)
    summary = summary_of(tmp_path, "--dtype", "bfloat16", *flags)
    assert summary.startswith("on cpu (")
    assert summary.endswith(f"dtype bfloat16, path eager, batch size 8, context 40 tokens, {cache}")


def test_an_embedder(tmp_path):
    save_model(tmp_path, "bert")
    add_modules(tmp_path, {"pooling_mode_mean_tokens": True})
    assert summary_of(tmp_path).endswith(
        "dtype float32, path eager, batch size 64, context 40 tokens, no KV cache pool"
    )
