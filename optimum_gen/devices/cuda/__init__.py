"""NVIDIA GPUs: CUDA graphs around torch's own operators, some of them fused by torch.compile."""
