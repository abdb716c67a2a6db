"""Small lm-eval tasks that need no download. Their text is model-written."""

import json

import yaml

NAMES = ["local_choice", "local_perplexity", "local_generation"]
FACTS = [
    ("What do bees make", "sweet honey", ["cold milk", "iron nails", "a", "sweet honey"]),
    ("Where do fish live", "in water", ["in water", "in trees", "on the moon", "under beds"]),
    ("What falls from clouds", "rain", ["heavy stones", "rain", "bread", "old shoes"]),
]
SENTENCE = "On day {} the ferry left the harbour at dawn, and the café by the pier stayed shut. "


def write_tasks(folder, sentences, facts=FACTS):
    """Each task's first document starts with a passage of this many sentences."""
    passage = "".join(SENTENCE.format(day) for day in range(sentences))
    documents = [
        {"text": f"{'' if index else passage}Q: {question}?\nA:", "answer": answer, "choices": choices}
        | {"label": choices.index(answer)}
        for index, (question, answer, choices) in enumerate(facts)
    ]
    data = folder / "documents.jsonl"
    data.write_text("".join(json.dumps(document) + "\n" for document in documents))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "text",
    }
    tasks = [
        {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
        {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        {
            "output_type": "generate_until",
            "doc_to_target": "answer",
            "generation_kwargs": {"until": [".", "\n", "5"], "max_gen_toks": 8, "do_sample": False},
        },
    ]
    for name, task, metric in zip(NAMES, tasks, ("acc", "bits_per_byte", "exact_match"), strict=True):
        aggregation = metric if metric == "bits_per_byte" else "mean"
        metrics = [{"metric": metric, "aggregation": aggregation, "higher_is_better": aggregation == "mean"}]
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "metric_list": metrics} | common | task))
    return folder


def responses(results):
    """Every request's answer: its log-likelihoods, and apart from them its texts and is-greedy flags."""
    numbers, others = [], []
    for name in sorted(results["samples"]):
        for sample in results["samples"][name]:
            for [answer] in sample["resps"]:
                for part in answer if isinstance(answer, list | tuple) else [answer]:
                    (numbers if isinstance(part, float) else others).append(part)
    return numbers, others


def metrics(results):
    return {
        (name, key): value
        for name, values in results["results"].items()
        for key, value in values.items()
        if isinstance(value, float)
    }
