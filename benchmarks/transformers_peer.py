"""The peer of speed.py for fine-tuning: transformers in eager PyTorch, with our recipe."""

import math

import pandas as pd
import torch
import transformers

from robust_clip.data.dataset import Split
from robust_clip.experiment.task import Task


def fine_tune(task: Task, table: str) -> float:
    """Trains every layer on a task's own rows, in float32, and gives the test accuracy."""
    config, name = task.settings, task.settings.model.removeprefix("hf:")
    texts = pd.read_csv(table, keep_default_na=False).text.to_numpy()
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(task.dataset.classes)
    )
    head = [*model.classifier.parameters(), *model.bert.pooler.parameters()]
    body = [p for p in model.parameters() if not any(p is own for own in head)]
    assert config.learning_rate and config.head_rate and config.warmup_share
    rate, size = config.learning_rate, config.batch_size
    groups = [{"params": body}, {"params": head, "lr": rate * config.head_rate}]
    optimizer = torch.optim.AdamW(groups, rate, weight_decay=config.weight_decay, fused=True)
    steps = config.epochs * math.ceil(len(task.train) / size)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, round(config.warmup_share * steps), steps
    )

    def logits_and_labels(split: Split, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        batch = split.take(rows.numpy())
        inputs = tokenize(list(texts[batch.rows]), padding=True, return_tensors="pt")
        return model(**inputs).logits, torch.from_numpy(batch.labels).long()

    model.train()
    for _ in range(config.epochs):
        for rows in torch.randperm(len(task.train)).split(size):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(*logits_and_labels(task.train, rows)).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.inference_mode():
        batches = torch.arange(len(task.test)).split(size)
        found = (logits_and_labels(task.test, rows) for rows in batches)
        return sum(int((z.argmax(1) == y).sum()) for z, y in found) / len(task.test)
