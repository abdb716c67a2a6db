"""Keeps each model's answers apart in the harness's cache, whose keys name only the request."""

from typing import Any

from sqlitedict import SqliteDict  # type: ignore[import-untyped, unused-ignore]

from optimum_gen.evaluation.harness import HarnessWorker
from optimum_gen.jobs.fingerprint import digest_values, fingerprint
from optimum_gen.parallel.group import Group, on_first_rank


def use_own_table(cache: SqliteDict, worker: HarnessWorker, settings: dict[str, Any]) -> None:
    """Point `cache` at the table of this model and these `settings`, which are all else that decides an answer."""
    startup = worker.startup
    group = Group() if worker.leads else worker.group  # the ranks that run the harness, each with a cache of its own
    if worker.fingerprint is None or not worker.has_loaded:  # loaded weights stay as they are when their source changes
        worker.fingerprint = on_first_rank(group, lambda: startup.beside_model(fingerprint))
    table = f"optimum_gen_{digest_values(worker.fingerprint, startup.options.ignore_generation_config, settings)}"
    SqliteDict(cache.filename, tablename=table).close()  # opening a table creates it
    cache.tablename = table

    if startup.fp8 is not None and startup.fp8.measures:  # a request that the cache answered would not be measured
        cache.clear()
    if group.size > 1:  # the ranks must skip the same requests
        own = dict(cache.items())
        shared = group.share(own)
        if own != shared:
            cache.clear()
            cache.update(shared)
