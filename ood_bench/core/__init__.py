"""What every layer shares. Nothing here knows of a method, a dataset or a run."""
