"""The records of a Hub or local dataset, through `datasets`."""

import logging
import random
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from optimum_gen.errors import InputError, first_line
from optimum_gen.jobs.fields import Columns, Record, listing, normal_name
from optimum_gen.jobs.records import make_records

logger = logging.getLogger(__name__)

SPLITS = ("test", "validation", "train")
BUILDERS = {".parquet": "parquet", ".arrow": "arrow", ".json": "json", ".jsonl": "json", ".csv": "csv", ".txt": "text"}


def read_dataset(
    name: str,
    column_name: str | None,
    most: int | None,
    seed: int,
    token: str | None = None,
    kept: Collection[str] | None = None,
) -> Iterator[Record]:
    """Its rows in order or, if there are more than `most`, a sample of them that `seed` decides."""
    table = _choose_split(_load(name, token), name)
    column = _choose_column(table, name, column_name)
    id_column = next((each for each in table.column_names if normal_name(each) == "id" and each != column), None)
    indices: range | list[int] = range(len(table))
    # Other columns are the dataset's own business: one named `temperature` is no sampling setting.
    others = [each for each in table.column_names if normal_name(each) not in ("id", "prompt", "messages")]
    wanted = set(map(normal_name, others if kept is not None and not kept else kept or ()))
    others = [each for each in others if each != column and normal_name(each) in wanted]
    table = table.select_columns([column, *filter(None, [id_column]), *others])
    if most is not None and most < len(table):
        indices = sorted(random.Random(seed).sample(indices, most))
        table = table.select(indices)
    key = "messages" if normal_name(column) == "messages" else "prompt"
    rows = (
        (
            index + 1,
            {key: row[column], "id": row[id_column] if id_column else index + 1} | {each: row[each] for each in others},
        )
        for index, row in zip(indices, table, strict=True)
    )
    return make_records(rows, name, None, Columns(None if kept is None else others), unit="row")


def _load(name: str, token: str | None) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise InputError("--dataset_name needs `datasets`: pip install 'optimum-gen[eval]'.") from error
    path = Path(name)
    if path.is_file() and path.suffix.lower() not in BUILDERS:
        raise InputError(f"Cannot read {name}: a dataset file ends in {', '.join(BUILDERS)}. Try --prompt_file.")
    try:
        if path.is_file():
            return datasets.load_dataset(BUILDERS[path.suffix.lower()], data_files=name)
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            return datasets.load_from_disk(name)
        repository, _, subset = (name, "", "") if path.is_dir() else name.partition(":")
        return datasets.load_dataset(repository, subset or None, token=token)
    except Exception as error:  # each format and each transport raises its own kinds
        cause = first_line(error.__cause__ or error)
        advice = " Name a subset as DATASET:SUBSET." if "Config name is missing" in cause else ""
        cause = cause.replace(token, "***") if token else cause
        raise InputError(f"Cannot load the dataset {name}: {cause}{advice}") from error


def _choose_split(loaded: Any, name: str) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    split = next((split for split in SPLITS if split in loaded), next(iter(loaded)) if len(loaded) == 1 else None)
    if split is None:
        raise InputError(f"{name} has none of the splits {listing(SPLITS)}. Its splits are {listing(loaded)}.")
    logger.info("Using the split %r of %s.", split, name)
    return loaded[split]


def _choose_column(table: Any, name: str, column_name: str | None) -> str:
    columns = {normal_name(column): column for column in table.column_names}
    for wanted in ("prompt", "messages") if column_name is None else (normal_name(column_name),):
        if wanted in columns:
            return columns[wanted]
    texts = [
        column
        for normal, column in columns.items()
        if normal != "id" and getattr(table.features[column], "dtype", None) in ("string", "large_string")
    ]
    if column_name is not None or not texts:
        raise InputError(
            f"{name} has no column {column_name or 'prompt'!r}. "
            f"Choose one with --column_name: {listing(table.column_names)}."
        )
    if len(texts) > 1:
        logger.warning("Using %r, the first of several text columns. --column_name chooses another.", texts[0])
    return texts[0]
