"""Which instructions the kernels are built with."""

import os

from optimum_gen.devices.cpu import cpuinfo
from optimum_gen.errors import InputError

CAP = "OPTIMUM_GEN_CPU_ISA"
# What each adds to the one before, as Linux names it.
FEATURES = {
    "portable": (),
    "avx2": ("avx2", "fma"),
    "avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl"),
    "avx512_vnni": ("avx512_vnni",),
    "avx512_bf16": ("avx512_bf16",),
}


def available() -> list[str]:
    """Those that this processor runs, the best last."""
    flags = set((cpuinfo.field("flags") or "").split())
    return [name for name in FEATURES if flags.issuperset(_features(name))]


def chosen() -> str:
    cap = os.environ.get(CAP) or list(FEATURES)[-1]
    if cap not in FEATURES:
        raise InputError(f"{CAP} must be one of {', '.join(FEATURES)}; got {cap!r:.40}.")
    return available()[: list(FEATURES).index(cap) + 1][-1]


def compiler_flags(name: str) -> list[str]:
    # With FMA instructions the kernels fuse by hand, so that every copy of a loop rounds alike.
    fusing = "-ffp-contract=fast" if name == "portable" else "-ffp-contract=off"
    return [fusing, *(f"-m{feature.replace('_', '')}" for feature in _features(name))]


def _features(name: str) -> list[str]:
    names = list(FEATURES)
    return [feature for each in names[: names.index(name) + 1] for feature in FEATURES[each]]
