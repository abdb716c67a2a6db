"""The records of a Hub or local dataset.

`datasets` finds the files, and reads those that store their types. CSV and JSON are read as prompt files are, because
it would guess their types: `007` would become 7, and `NA` nothing.
"""

import contextlib
import itertools
import logging
import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimum_gen.errors import InputError, first_line
from optimum_gen.extras import install_command
from optimum_gen.files.text import open_text
from optimum_gen.jobs.fields import Columns, Record, listing, normal_name
from optimum_gen.jobs.lines import Malformed
from optimum_gen.jobs.records import json_file_rows, make_records, text_rows
from optimum_gen.jobs.table_rows import table_rows

logger = logging.getLogger(__name__)

SPLITS = ("test", "validation", "train")
FORMATS = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".json": "json",
    ".jsonl": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
}
TEXT_FORMATS = ("csv", "json", "text")
# With one of these, a dataset's card says how its files are laid out, and only `datasets` can follow that.
LAYOUT_OPTIONS = ("field", "column_names", "names", "skiprows", "escapechar", "quoting", "comment")
ROWS_AT_A_TIME = 64

Numbered = Iterator[tuple[int, Any]]  # rows, each with its place in the dataset, from 1


def read_dataset(
    name: str,
    column_name: str | None,
    most: int | None,
    seed: int,
    token: str | None = None,
    kept: Collection[str] | None = None,
    encoding: str | None = None,
) -> Iterator[Record]:
    """Its rows in order or, if there are more than `most`, a sample of them that `seed` decides."""
    split = _open_split(name, token, column_name, encoding)
    chosen = None
    if most is not None and most < (count := split.count()):
        chosen = sorted(random.Random(seed).sample(range(count), most))
    rows = ((number, _with_id(row, number)) for number, row in split.rows(chosen))
    first = list(itertools.islice(rows, 1))
    if column_name is None and first and isinstance(first[0][1], Mapping):
        column_name = next((each for each in first[0][1] if normal_name(each) == "prompt"), None)
    # Other columns are the dataset's own business: one named `temperature` is no sampling setting.
    columns = Columns(kept, setting_fields=())
    return make_records(itertools.chain(first, rows), name, column_name, columns, unit="row")


@dataclass
class _TypedSplit:
    """A split that `datasets` has read."""

    dataset: Any

    def count(self) -> int:
        return len(self.dataset)

    def rows(self, chosen: list[int] | None) -> Numbered:
        dataset = self.dataset if chosen is None else self.dataset.select(chosen)
        batches = dataset.with_format("arrow").iter(ROWS_AT_A_TIME)  # in this format, images are not decoded
        rows = (row for batch in batches for row in batch.to_pylist())
        return ((index + 1, row) for index, row in zip(chosen or range(len(dataset)), rows, strict=True))


@dataclass
class _TextSplit:
    """A split in files of one of `TEXT_FORMATS`."""

    paths: list[str]
    format: str
    column_name: str | None
    encoding: str | None

    def count(self) -> int:
        return sum(1 for _ in self.rows(None))

    def rows(self, chosen: list[int] | None) -> Numbered:
        wanted = set(chosen or ())
        rows = itertools.chain.from_iterable(map(self._rows_of, self.paths))
        return ((index + 1, row) for index, row in enumerate(rows) if chosen is None or index in wanted)

    def _rows_of(self, path: str) -> Iterator[Any]:
        with open_text(path, self.encoding) as file:
            if self.format == "csv":
                rows = table_rows(file, self.column_name, spell=str.strip)
            else:
                rows = json_file_rows(file, Path(path).suffix.lower()) if self.format == "json" else text_rows(file)
            try:
                for _, row in rows:
                    if isinstance(row, Malformed):
                        raise row
                    yield {"text": row} if isinstance(row, str) else row
            except Malformed as fault:
                raise InputError(f"{path}, line {fault}") from fault


def _open_split(
    name: str, token: str | None, column_name: str | None, encoding: str | None
) -> _TypedSplit | _TextSplit:
    path = Path(name)
    file_format = FORMATS.get(path.suffix.lower()) if path.is_file() else None
    if path.is_file() and file_format is None:
        raise InputError(f"Cannot read {name}: a dataset file ends in {', '.join(FORMATS)}. Try --prompt_file.")
    if file_format in TEXT_FORMATS:
        return _TextSplit([name], file_format, column_name, encoding)
    try:
        import datasets
    except ImportError as error:
        raise InputError(f"--dataset_name needs `datasets`. Run `{install_command('eval')}`.") from error

    with _explaining(name, token):
        if file_format is not None:
            return _TypedSplit(_choose_split(datasets.load_dataset(file_format, data_files=name), name))
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            return _TypedSplit(_choose_split(datasets.load_from_disk(name), name))
        repository, _, subset = (name, "", "") if path.is_dir() else name.partition(":")
        builder = datasets.load_dataset_builder(repository, subset or None, token=token)
        config = builder.config
        if builder.name not in ("csv", "json") or any(getattr(config, option, None) for option in LAYOUT_OPTIONS):
            return _TypedSplit(_choose_split(datasets.load_dataset(repository, subset or None, token=token), name))
        downloads = datasets.DownloadManager(download_config=datasets.DownloadConfig(token=token))
        fetched = downloads.download_and_extract(list(_choose_split(config.data_files, name)))
        paths = [str(file) for file in downloads.iter_files(fetched)]
        return _TextSplit(paths, builder.name, column_name, encoding or config.encoding)


@contextlib.contextmanager
def _explaining(name: str, token: str | None) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each format and each transport raises its own kinds
        cause = first_line(error.__cause__ or error)
        advice = " Name a subset as DATASET:SUBSET." if "Config name is missing" in cause else ""
        cause = cause.replace(token, "***") if token else cause
        raise InputError(f"Cannot load the dataset {name}: {cause}{advice}") from error


def _choose_split(loaded: Any, name: str) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    splits = {str(split): content for split, content in loaded.items()}
    split = next((split for split in SPLITS if split in splits), next(iter(splits)) if len(splits) == 1 else None)
    if split is None:
        raise InputError(f"{name} has none of the splits {listing(SPLITS)}. Its splits are {listing(splits)}.")
    logger.info("Using the split %r of %s.", split, name)
    return splits[split]


def _with_id(row: Any, number: int) -> Any:
    """A row without an id gets its place in the whole dataset, and not in the sample."""
    has_id = not isinstance(row, Mapping) or "id" in map(normal_name, row)
    return row if has_id else {**row, "id": number}
