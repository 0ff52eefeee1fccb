"""One run: its config, recipes, folder, checkpoints and logging."""
