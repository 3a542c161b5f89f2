"""Fine-tunes distilgpt2 under Hugging Face's Trainer: Muon for the hidden matrices, AdamW for the rest, one clip norm.

It trains once straight through, and once from the checkpoint halfway. It needs `transformers` and `accelerate`, and
downloads the model.
"""

from __future__ import annotations

import tempfile
from pydoc_data.topics import topics
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from optim_gpu.torch import MuonAdamW

MODEL, STEPS, LENGTH = "distilbert/distilgpt2", 6, 48


def train(model: Any, rows: list[list[int]], folder: str, resume: str | None = None) -> list[float]:
    """Return each step's loss. It saves a checkpoint halfway."""
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        weight_decay=0.1,
        max_grad_norm=0,  # The optimizer clips, in its own pass.
        logging_steps=1,
        save_steps=STEPS // 2,
        report_to="none",
        disable_tqdm=True,
    )
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    # Trainer makes groups of tensors without names, so the model has to tell which are embeddings.
    optimizer = MuonAdamW, {"module": model, "lr": 1e-4, "clip_norm": 1.0}
    trainer: Any = Trainer(model, arguments, train_dataset=dataset, optimizer_cls_and_kwargs=optimizer)
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["assignment"][:3000])["input_ids"]
    rows = [tokens[at : at + LENGTH] for at in range(0, len(tokens) - LENGTH, LENGTH)]
    with tempfile.TemporaryDirectory() as folder:
        straight = train(AutoModelForCausalLM.from_pretrained(MODEL), rows, folder)
        resumed = train(AutoModelForCausalLM.from_pretrained(MODEL), rows, folder, f"{folder}/checkpoint-{STEPS // 2}")
    print("straight", *(f"{loss:.5f}" for loss in straight))
    print("resumed ", *(f"{loss:.5f}" for loss in resumed))
    raise SystemExit(0 if resumed == straight else "The resumed run differs.")
