"""The training progress bar."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from ood_bench.core.terminal import Progress


class TrainingProgress(Callback):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.progress.advance()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        total = (trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches)[0]
        self.progress.advance(0, note=f"(evaluating {batch_idx + 1}/{total})")
