import os

_LAUNCHER_VARIABLES = (
    ("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
)


def _from_launcher():
    for names in _LAUNCHER_VARIABLES:
        if all(name in os.environ for name in names):
            return tuple(int(os.environ[name]) for name in names)
    return 1, -1, -1


def initialize_distributed_hpu(world_size=None, rank=None, local_rank=None):
    if None in (world_size, rank, local_rank):
        world_size, rank, local_rank = _from_launcher()
    if local_rank >= 0 and world_size > 1 and "HLS_MODULE_ID" not in os.environ:
        visible = os.environ.get("HABANA_VISIBLE_MODULES")
        os.environ["HLS_MODULE_ID"] = visible.split(",")[local_rank] if visible else str(local_rank)
    return world_size, rank, local_rank


initialize_distributed_hpu()
