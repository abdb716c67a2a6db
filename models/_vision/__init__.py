"""How each multimodal model reads images: one file for each `model_type`."""
