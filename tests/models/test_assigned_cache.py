import pytest

from optimum_gen.model import registry
from support.assignments import CACHE_MODES, check_assignments, direct_logits, engine_logits
from support.checker import tiny_model
from support.plain import Generator


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("mode", CACHE_MODES)
@pytest.mark.parametrize("model_type", registry.model_types())
def test_assigned_tensors_are_used(model_type, mode, graphs):
    model = tiny_model(model_type)
    generator = Generator(model, device="cpu", use_hpu_graphs=graphs, **CACHE_MODES[mode])
    check_assignments(generator, model, direct_logits)
    check_assignments(generator, model, engine_logits)
    assert (generator.graphs_built > 0) == graphs
