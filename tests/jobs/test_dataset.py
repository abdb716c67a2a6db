"""A dataset's rows arrive as they were written, from the column that was meant."""

import gzip
import json
import random

import datasets
import pytest

from optimum_gen import InputError
from optimum_gen.jobs.dataset import read_dataset

CELLS = ["007", "1e5", "2024-01-02", "NA", "null", "TRUE", "1.50"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    for name in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH", "EXTRACTED_DATASETS_PATH"):
        monkeypatch.setattr(datasets.config, name, tmp_path / "cache")


def save(folder, layout, rows):
    """Returns the dataset's name."""
    (data := folder / "data").mkdir(exist_ok=True)
    file = data / layout.removeprefix("folder of ")
    if ".csv" in layout:
        file.write_text("\n".join(",".join(cells) for cells in [rows[0], *(row.values() for row in rows)]))
    elif ".jsonl" in layout:
        lines = "\n".join(map(json.dumps, rows)).encode()
        file.write_bytes(gzip.compress(lines) if layout.endswith(".gz") else lines)
    elif ".json" in layout:
        file.write_text(json.dumps(rows, indent=1))
    else:
        datasets.Dataset.from_list(rows).to_parquet(file)
    return str(data if layout.startswith("folder") else file)


def read(name, column_name=None, most=None, **keywords):
    return list(read_dataset(name, column_name, most, seed=0, **keywords))


LAYOUTS = ["a.csv", "a.jsonl", "a.json", "a.parquet", "folder of test.csv", "folder of test.jsonl.gz"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cells_are_not_retyped(tmp_path, layout):
    rows = [{"id": f"00{index}", "prompt": cell, "Day": "2024-01-02", "seed": cell} for index, cell in enumerate(CELLS)]
    records = read(save(tmp_path, layout, rows), kept=[])
    assert [{"id": each.id, "prompt": each.prompt, **each.columns} for each in records] == rows
    assert not any(each.settings for each in records)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_among_several_text_columns_the_user_chooses(tmp_path, layout):
    name = save(tmp_path, layout, [{"title": "Peru", "question": f"Why {index}?"} for index in range(9)])
    with pytest.raises(InputError, match=r"(?s)(?=.*--column_name).*'title', 'question'"):
        read(name)
    drawn = sorted(random.Random(0).sample(range(9), 3))
    sample = read(name, "question", most=3)
    assert [(each.id, each.prompt) for each in sample] == [(index + 1, f"Why {index}?") for index in drawn]


def test_a_label_beside_a_chat_is_not_run(tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    name = save(tmp_path, "a.parquet", [{"source": "forum", "conversation": chat}])
    with pytest.raises(InputError, match="--column_name"):
        read(name)
    assert read(name, "conversation")[0].messages == chat


def test_a_code_page_needs_the_flag(tmp_path):
    (file := tmp_path / "a.txt").write_bytes("Słowo\n".encode("cp1250"))
    with pytest.raises(InputError, match="--encoding"):
        read(str(file))
    assert read(str(file), encoding="cp1250")[0].prompt == "Słowo"
