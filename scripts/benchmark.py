"""Times ood_bench, each feature beside a baseline in the same run, and prints the rows of docs/speed.md.

    python scripts/benchmark.py                  # everything, at sizes for a CPU
    python scripts/benchmark.py pacs --full      # the whole main job, for a GPU
    python scripts/benchmark.py domainbed --domainbed DIR

Real data comes from $OOD_BENCH_DATA. Each section starts with empty caches, in a temporary folder.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import commands, images, methods, partitioners  # noqa: F401 (they register their sections)
from benchmarks.harness import SECTIONS, Bench

from ood_bench.core.errors import match_name
from ood_bench.core.files import default_data_dir
from ood_bench.core.process import tune_process


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--full", action="store_true", help="pacs: all images and all 5,001 steps")
    parser.add_argument("--domainbed", type=Path, metavar="DIR", help="domainbed: your clone of it")
    options = parser.parse_args()
    tune_process()
    os.environ["OOD_BENCH_DATA"] = str(default_data_dir())
    for name in [match_name("section", name, SECTIONS) for name in options.sections] or SECTIONS:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["OOD_BENCH_CACHE"] = f"{folder}/cache"
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
            SECTIONS[name](Bench(Path(folder), options))


if __name__ == "__main__":
    main()
