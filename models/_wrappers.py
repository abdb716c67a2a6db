"""Multimodal model types whose text model, given no image or sound, computes what it would on its own."""

MODEL_TYPES = ("gemma3", "gemma4", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe")

# Their modules for images and sound.
OTHER_PARTS = (
    *("vision_tower", "vision_model", "visual", "multi_modal_projector", "embed_vision"),
    *("audio_tower", "embed_audio"),
)

# Fields of the text model that a wrapper pays no heed to. They must have these values.
IGNORED = {"gemma3": {"final_logit_softcapping": None}}
