from . import hccl  # noqa: F401
