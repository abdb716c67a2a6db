"""Which instructions the kernels are built with."""

import os

from optimum_gen.devices.cpu import cpuinfo
from optimum_gen.errors import InputError

CAP = "OPTIMUM_GEN_CPU_ISA"
_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# What each needs, as Linux names it. The best is last.
FEATURES = {
    "portable": (),
    "avx2": _AVX2,
    "avx_vnni": (*_AVX2, "avx_vnni"),
    "avx512": _AVX512,
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512_bf16": (*_AVX512, "avx512_vnni", "avx512_bf16"),
}


def available() -> list[str]:
    """Those that this processor runs, the best last."""
    flags = set((cpuinfo.field("flags") or "").split())
    return [name for name in FEATURES if flags.issuperset(FEATURES[name])]


def chosen() -> str:
    cap = os.environ.get(CAP) or list(FEATURES)[-1]
    if cap not in FEATURES:
        raise InputError(f"{CAP} must be one of {', '.join(FEATURES)}; got {cap!r:.40}.")
    allowed = list(FEATURES)[: list(FEATURES).index(cap) + 1]
    return [name for name in available() if name in allowed][-1]


def compiler_flags(name: str) -> list[str]:
    # With FMA instructions the kernels fuse by hand, so that every copy of a loop rounds alike.
    fusing = "-ffp-contract=fast" if name == "portable" else "-ffp-contract=off"
    return [fusing, *(f"-m{feature.replace('_', '')}" for feature in FEATURES[name])]
