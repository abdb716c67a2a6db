"""What users did with release 81ad12a. The tests go on from there, in a copy of data/81ad12a."""

from released.compare import DATA

from optimum_gen import Generator, SamplingParams

STORED = DATA / "81ad12a"
JOBS = {"defaults": [], "chats": ["--batch_size", "2"], "calls": [], "adapted": ["--peft_model", "adapter"]}


def job_command(name):
    files = ["--prompt_file", f"{name}/prompts.jsonl", "--output_file", f"{name}/results.jsonl"]
    return ["generate", "model", "--device", "cpu", *files, *JOBS[name]]


def saved_answers(folder):
    generator = Generator.from_pretrained(str(folder), device="cpu", dtype="float32")
    [completion] = generator.generate(["the quick fox"], SamplingParams(max_new_tokens=6, logprobs=True))
    return {"token_ids": completion.token_ids, "logprobs": completion.logprobs}
