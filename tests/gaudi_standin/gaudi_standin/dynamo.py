"""Keeps the stand-in's own Python out of torch.compile."""

import torch


def hide_from_dynamo(function):
    """After a graph break dynamo compiles every Python frame it meets, kernels included, unless told not to."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # nor may it inline this; torch.compiler.disable would import dynamo
    return function
