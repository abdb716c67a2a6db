"""A run's options are settled once, into a `RunConfig` that nothing edits."""

import dataclasses
import json
import pickle
import shutil

import pytest

from optimum_gen import Generator, InputError, SamplingParams
from optimum_gen.options import Options
from optimum_gen.replicas.model_copy import ModelCopy
from optimum_gen.replicas.settings import ReplicaOptions
from optimum_gen.startup import replicated
from optimum_gen.startup.build import build
from optimum_gen.startup.local import open_run
from support.checker import tiny_model
from support.checkpoints import ROOT

PLAIN = {"device": "cpu", "use_hpu_graphs": False}


@pytest.mark.parametrize(
    ("given", "length", "limit"),
    [
        ({"max_length": 40}, 40, "max_length is 40"),
        ({"max_length_cap": 40}, 40, "max_length is 40"),
        ({"max_length_cap": 40, "cache_tokens": 64}, 40, "max_length is 40"),
        ({"max_length_cap": 40, "cache_tokens": 32}, 32, "pool holds 32 tokens"),
        ({"max_length": 32, "cache_tokens": 32}, 32, "max_length is 32"),
        ({"cache_tokens": 32}, 32, "pool holds 32 tokens"),
    ],
)
def test_every_part_gets_the_one_config(given, length, limit):
    startup = open_run(Options(**PLAIN, **given), tiny_model("llama"))
    config = startup.config
    generator = Generator.from_startup(startup)
    assert generator.options is generator.device.options is config.options
    assert config.max_length == generator.processor.max_length == length
    assert pickle.loads(pickle.dumps(config)) == config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.max_length = 1
    with pytest.raises(InputError, match=limit):
        generator.generate([[5] * length], SamplingParams(max_new_tokens=2))


class InThisProcess:
    """A deployment of one replica that needs no Ray."""

    def __init__(self, _replica_options, loader, options, _is_live):
        self.open = ModelCopy(loader.open(options), loader.build).open
        assert loader.build is build


@pytest.mark.parametrize(("ignored", "beams"), [(None, 3), ("num_beams", None)])
def test_a_driver_reads_prompts_by_the_config_of_its_replicas(ignored, beams, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/released/data/model", tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"num_beams": 3}))
    monkeypatch.setattr(replicated, "Deployment", InThisProcess)
    options = Options(**PLAIN, cache_tokens=32, ignore_generation_config=ignored)
    driver = replicated.open_replicated(
        ReplicaOptions(replicas=1), lambda own: open_run(own, str(folder)), options, str(folder), None, is_live=False
    )
    assert (driver.options.page_size, driver.processor.max_length) == (32, 32)
    assert driver.processor.defaults.get("num_beams") == beams
