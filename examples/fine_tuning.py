"""Can a pretrained encoder change its norms, if it is fine-tuned afterwards?

    STSB=stsb normkit compare --task examples/fine_tuning.py:task --norms original,rmsnorm

STSB names a folder with two splits of the STS Benchmark (Cer et al., 2017): `dev.tsv` to train on
and `test.tsv` to score. Each has the columns `sentence1`, `sentence2` and `score`, from 0 to 5.
MODEL names another encoder than MiniLM, on the hub or in a folder.
"""

import csv
import os
from pathlib import Path

import torch
import transformers
from torch.utils.data import DataLoader

import normkit

FOLDER = Path(os.environ.get("STSB", "stsb"))
MODEL = os.environ.get("MODEL", "sentence-transformers/all-MiniLM-L6-v2")

transformers.logging.set_verbosity_error()  # or each run reports its new head
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)


def read(name: str) -> list[dict[str, str]]:
    with (FOLDER / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def collate(rows: list[dict[str, str]]) -> dict[str, torch.Tensor]:
    pairs = [row["sentence1"] for row in rows], [row["sentence2"] for row in rows]
    tokens = tokenizer(*pairs, padding=True, truncation=True, max_length=64, return_tensors="pt")
    return {**tokens, "labels": torch.tensor([float(row["score"]) for row in rows])}


def make_model() -> torch.nn.Module:
    return transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1)


def absolute_error(output: transformers.utils.ModelOutput, batch: dict) -> torch.Tensor:
    return (output.logits[:, 0] - batch["labels"]).abs().mean()


task = normkit.Task(
    model=make_model,
    pretrained=True,
    train=DataLoader(read("dev.tsv"), batch_size=16, shuffle=True, collate_fn=collate),
    validation=DataLoader(read("test.tsv")[::4], batch_size=32, collate_fn=collate),
    loss=lambda output, batch: output.loss,
    metric=absolute_error,
    higher_is_better=False,
    optimizer=lambda model, lr: torch.optim.AdamW(normkit.param_groups(model, 0.01), lr),
    schedule=lambda optimizer, steps: transformers.get_linear_schedule_with_warmup(
        optimizer, steps // 10, steps
    ),
)

if __name__ == "__main__":
    print(normkit.compare(task, norms="original,rmsnorm"))
