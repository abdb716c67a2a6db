"""The measurement files on disk: one set of files a run, named as Neural Compressor names them.

Only the JSON files are ever read. An .npz is a pickle, which can run code; it is written for other tools.
"""

import glob
import json
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from optimum_gen.errors import InputError
from optimum_gen.files.folders import copy_permissions, draft_folder, publish
from optimum_gen.fp8 import measurements as formats
from optimum_gen.fp8.config import CHOSEN_CONFIG, DEFAULT_PREFIX, QuantConfig
from optimum_gen.fp8.measurements import Measurements

logger = logging.getLogger(__name__)

UNSAVED_FOLDER = "unsaved"
Place = tuple[int, int] | None  # the rank and the world size in a file's name; None for a run without ranks


def how_to_measure(config: QuantConfig) -> str:
    prefix = config.settings["dump_stats_path"]
    is_usual = Path(prefix) == Path(DEFAULT_PREFIX)
    step = "QUANT_CONFIG=maxabs_measure" if is_usual else f'a config of mode MEASURE and dump_stats_path "{prefix}"'
    return f"Measure this model first: run the same command with {step}, or use `optimum-gen calibrate`."


def load(config: QuantConfig) -> Measurements:
    """The newest complete set, with all its ranks merged."""
    stem, remedy = config.stem, how_to_measure(config)
    sets = _sets(stem)
    if not sets:
        raise InputError(f"{config.origin} quantizes, but there is no {stem}*.json.{_near_misses(stem)} {remedy}")
    complete = [files for size, files in sets if len(files) == size]
    if not complete:
        size, files = sets[0]
        missing = [f"{stem.name}_{rank}_{size}.json" for rank in range(min(size, 4096)) if rank not in files]
        raise InputError(f"The measurements in {stem.parent} are incomplete: {_first(missing)} missing. {remedy}")
    chosen = sorted(complete[0].values())
    if len(sets) > 1:
        logger.warning(
            "%s holds several sets of measurements. Using the newest complete one: %s", stem.parent, chosen[0]
        )
    return formats.merge(_read(file, remedy) for file in chosen)


def save(stem: Path, ranks: Mapping[Place, Measurements], modules: list[str]) -> None:
    """Put a new set in place of the earlier ones, and of the scales that other tools cached from those.

    A complete set is there at every moment: all is written aside first, and earlier files leave last.
    """
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        with draft_folder(stem.parent) as draft:
            for place, measurements in ranks.items():
                _write(draft / stem.name, place, measurements, modules)
            earlier = _back_up(stem)
            written = sorted(os.listdir(draft))
            most_private = _most_private(_files(stem))  # a set for another number of ranks has other names
            for name in written:
                publish(draft / name, stem.parent / name, beside=most_private)
        for file in earlier:
            if file.name not in (*written, CHOSEN_CONFIG):
                file.unlink()
    except OSError as error:
        raise InputError(f"Cannot write the measurements to {stem.parent}: {error.strerror}.") from error


def save_aside(stem: Path, place: Place, measurements: Measurements, modules: list[str]) -> None:
    """One rank's files, in UNSAVED_FOLDER. They are as private as the set that they stand beside."""
    folder = stem.parent / UNSAVED_FOLDER
    folder.mkdir(exist_ok=True)
    with draft_folder(folder) as draft:
        _write(draft / stem.name, place, measurements, modules)
        for file in list(draft.iterdir()):
            publish(file, folder / file.name, beside=_most_private(_files(stem)))


def _write(stem: Path, place: Place, measurements: Measurements, modules: list[str]) -> None:
    """One rank's files."""
    suffix, rank = ("", None) if place is None else (f"_{place[0]}_{place[1]}", place[0])
    contents = {
        ".json": formats.to_json(measurements, rank),
        ".npz": formats.to_npz(measurements, rank),
        "_mod_list.json": json.dumps(modules, indent=4).encode(),
    }
    for ending, data in contents.items():
        with open(f"{stem}{suffix}{ending}", "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


def _files(stem: Path) -> list[Path]:
    """Measurements, module lists and cached scales."""
    ours = re.compile(rf"{re.escape(stem.name)}(_[A-Z][A-Z0-9_]*)?(_\d+_\d+)?(\.npz|\.json|_mod_list\.json)")
    return [file for file in stem.parent.glob(f"{glob.escape(stem.name)}*") if ours.fullmatch(file.name)]


def _most_private(files: list[Path]) -> Path | None:
    return min(files, key=lambda file: (file.stat().st_mode & 0o077).bit_count(), default=None)


def _sets(stem: Path) -> list[tuple[int, dict[int, Path]]]:
    """Each set's world size and its JSON files by rank, newest first."""
    sets: dict[int | None, dict[int, Path]] = {}
    for file in _files(stem):
        if match := re.fullmatch(r"(?:_(\d+)_(\d+))?\.json", file.name.removeprefix(stem.name)):
            rank, size = (int(match[1]), int(match[2])) if match[1] else (0, None)
            if (size is None or rank < size) and file.is_file():
                sets.setdefault(size, {})[rank] = file
    found = [(size or 1, files) for size, files in sets.items()]
    return sorted(found, key=lambda each: (max(file.stat().st_mtime for file in each[1].values()), each[0]))[::-1]


def _read(file: Path, remedy: str) -> Measurements:
    try:
        measurements = formats.from_json(file.read_bytes())
        if not measurements:
            raise ValueError("it holds no module")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is damaged: {error}. {remedy}") from error
    return measurements


def _near_misses(stem: Path) -> str:
    if _sets(unsaved := stem.parent / UNSAVED_FOLDER / stem.name):
        return f" A run that ended without saving left some in {unsaved.parent}; move them up a folder to use them."
    if any(file.suffix == ".npz" for file in _files(stem)):
        return " The .npz files there are not loaded, because they are pickles: copy the .json files too."
    return ""


def _back_up(stem: Path) -> list[Path]:
    if earlier := _files(stem) + list(stem.parent.glob(CHOSEN_CONFIG)):
        folder = tempfile.mkdtemp(dir=stem.parent, prefix=time.strftime("backup_%Y-%m-%d_%H-%M-%S_"))
        for file in earlier:
            copy_permissions(file, Path(shutil.copy2(file, folder)))
        shutil.copymode(stem.parent, folder)
    return earlier


def _first(names: list[str]) -> str:
    return f"{names[0]} is" if len(names) == 1 else f"{names[0]} and {len(names) - 1} more are"
