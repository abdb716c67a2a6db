from gaudi_standin.attention import FusedSDPA, fp8_fused_sdpa  # noqa: F401
from gaudi_standin.rotary import (  # noqa: F401
    RotaryPosEmbeddingHelperV1,
    RotaryPosEmbeddingHelperV2,
    RotaryPosEmbeddingMode,
    apply_rotary_pos_emb,
)
