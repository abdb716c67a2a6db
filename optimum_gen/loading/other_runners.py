"""Which other runners read a checkpoint that `optimum-gen quantize` saves.

transformers is tested, with compressed-tensors. vLLM's and vllm-gaudi's limits were read from their source.
"""

from optimum_gen.loading.formats.base import Role
from optimum_gen.loading.recipe import Layout
from optimum_gen.model.family import Family


def obstacles(layout: Layout, family: Family) -> dict[str, str | None]:
    """By runner, why it cannot read the checkpoint, or None if it can."""
    common = _common_obstacle(layout, family)
    vllm = common
    if "head" in family.plain_elsewhere and any(layout.schemes_of(Role.HEAD)):
        vllm = vllm or "this model's output head must be plain there (--keep_head)"
    gaudi = vllm
    if any(scheme.bits == 8 for scheme in layout.schemes.values()):
        gaudi = gaudi or "it reads no 8-bit layers"
    transformers = common
    if "experts" in family.plain_elsewhere and layout.schemes_of(Role.EXPERT):
        transformers = "it would skip the experts, and answer wrongly"
    return {"transformers": transformers, "vLLM": vllm, "vllm-gaudi": gaudi}


def _common_obstacle(layout: Layout, family: Family) -> str | None:
    experts = layout.schemes_of(Role.EXPERT)
    if experts and "experts" in family.plain_elsewhere:
        return "it is not known to read this model's experts one by one"
    if len(experts) > 1 or None in experts:
        return "the experts' widths are not all multiples of 32, so they are not stored alike"
    if any(scheme and scheme.has_zeros for scheme in experts):
        return "it reads only symmetric experts"
    if any(layout.schemes_of(Role.EMBEDDING)):
        return "it cannot tie a head to a quantized embedding (--keep_head)"
    return None
