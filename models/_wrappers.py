"""Multimodal model types whose text model, given no image or sound, computes what it would on its own."""

MODEL_TYPES = (
    *("gemma3", "gemma4", "idefics3", "kimi_k25", "llama4", "mistral3"),
    *("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)

# Text models that exist only inside a wrapper: the model type that each equals on text, and the fields that it fixes.
SAME_AS: dict[str, tuple[str, dict[str, object]]] = {
    "qwen2_5_vl_text": ("qwen2", {}),
    "qwen3_vl_text": ("qwen3", {"use_sliding_window": False}),
    "qwen3_vl_moe_text": ("qwen3_moe", {"use_sliding_window": False, "norm_topk_prob": True}),
}

# Their modules for images and sound.
OTHER_PARTS = (
    *("vision_tower", "vision_model", "visual", "multi_modal_projector", "embed_vision", "connector"),
    *("mm_projector", "audio_tower", "embed_audio"),
)

# Fields of the text model that a wrapper pays no heed to. They must have these values.
IGNORED = {"gemma3": {"final_logit_softcapping": None}}
