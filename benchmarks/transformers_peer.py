"""The peer of speed.py for fine-tuning: transformers in eager PyTorch, with our recipe."""

import math
from collections.abc import Callable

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

    def logits_and_labels(split: Split, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        batch = split.take(rows.numpy())
        inputs = tokenize(list(texts[batch.rows]), padding=True, return_tensors="pt")
        return model(**inputs).logits, torch.from_numpy(batch.labels).long()

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(*logits_and_labels(task.train, rows))

    _train(model, head, task, loss_of)
    with torch.inference_mode():
        batches = torch.arange(len(task.test)).split(config.batch_size)
        found = (logits_and_labels(task.test, rows) for rows in batches)
        return sum(int((z.argmax(1) == y).sum()) for z, y in found) / len(task.test)


def tag_words(task: Task, train: pd.DataFrame, test: pd.DataFrame) -> float:
    """The same for the words of two tables of `tokens` and `label`. It gives seqeval's F1."""
    from seqeval.metrics import f1_score  # noqa: PLC0415 - only this peer needs it.

    name, classes = task.settings.model.removeprefix("hf:"), task.dataset.classes
    torch.manual_seed(task.settings.seed)
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        name, num_labels=len(classes)
    )

    def logits_of_words(rows: pd.DataFrame) -> list[torch.Tensor]:
        inputs = tokenize(
            list(rows.tokens), is_split_into_words=True, padding=True, return_tensors="pt"
        )
        return [
            logits[list(map(inputs.word_ids(index).index, range(len(words))))]
            for index, (logits, words) in enumerate(
                zip(model(**inputs).logits, rows.tokens, strict=True)
            )
        ]

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        batch = train.iloc[rows.numpy()]
        labels = torch.tensor([classes.index(label) for own in batch.label for label in own])
        return torch.nn.functional.cross_entropy(torch.cat(logits_of_words(batch)), labels)

    _train(model, list(model.classifier.parameters()), task, loss_of)
    with torch.inference_mode():
        batches = (test.iloc[rows.numpy()] for rows in torch.arange(len(test)).split(32))
        found = [logits.argmax(1) for batch in batches for logits in logits_of_words(batch)]
    return f1_score(list(test.label), [[classes[k] for k in own.tolist()] for own in found])


def _train(
    model: torch.nn.Module,
    head: list[torch.nn.Parameter],
    task: Task,
    loss_of: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    """Leaves the model in evaluation mode. `loss_of` takes places in the training split."""
    config = task.settings
    body = [p for p in model.parameters() if not any(p is own for own in head)]
    assert config.learning_rate and config.head_rate and config.warmup_share
    rate, size = config.learning_rate, config.batch_size
    groups = [{"params": body}, {"params": head, "lr": rate * config.head_rate}]
    optimizer = torch.optim.AdamW(groups, rate, weight_decay=config.weight_decay, fused=True)
    steps = config.epochs * math.ceil(len(task.train) / size)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, round(config.warmup_share * steps), steps
    )
    model.train()
    for _ in range(config.epochs):
        for rows in torch.randperm(len(task.train)).split(size):
            optimizer.zero_grad()
            loss_of(rows).backward()
            optimizer.step()
            schedule.step()
    model.eval()
