"""Fine-tunes distilgpt2 for a few steps under Hugging Face's Trainer, with a resume, beside torch's own AdamW.

It needs `transformers` and `accelerate`, and downloads the model.
"""

from __future__ import annotations

import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from optim_gpu.torch import AdamW

MODEL, STEPS, LENGTH = "distilbert/distilgpt2", 8, 48


def train(kind: type, folder: str, resume: str | None = None) -> list[float]:
    """Return each step's loss. It saves a checkpoint halfway."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["assignment"][:3000])["input_ids"]
    rows = [tokens[at : at + LENGTH] for at in range(0, len(tokens) - LENGTH, LENGTH)]
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        weight_decay=0.01,
        logging_steps=1,
        save_steps=STEPS // 2,
        report_to="none",
        disable_tqdm=True,
    )
    trainer: Any = Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizer_cls_and_kwargs=(kind, {"lr": 1e-4}),
    )
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def compare() -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        return {
            "torch": train(torch.optim.AdamW, f"{folder}/torch"),
            "optim_gpu": train(AdamW, f"{folder}/ours"),
            "resumed": train(AdamW, f"{folder}/again", f"{folder}/ours/checkpoint-{STEPS // 2}"),
            "resumed from torch": train(AdamW, f"{folder}/again", f"{folder}/torch/checkpoint-{STEPS // 2}"),
        }


if __name__ == "__main__":
    runs = compare()
    for name, losses in runs.items():
        print(f"{name:20}", *(f"{loss:.5f}" for loss in losses))
    worst = max(abs(x - y) for losses in runs.values() for x, y in zip(losses, runs["torch"], strict=True))
    raise SystemExit(0 if worst < 1e-4 else f"The losses differ from torch's by {worst:.2g}.")
