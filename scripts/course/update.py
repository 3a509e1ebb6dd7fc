"""Rewrite the outputs and the pictures of docs/course/ from the chapters' own code.

python scripts/course/update.py [--experiments] [CHAPTER_NUMBER...]
"""

import argparse
import time
from pathlib import Path

from chapters import CELL_PATTERN, CHAPTERS, COURSE_DIRECTORY, read_cells, run_code, run_example
from pictures import draw_pictures


def update_chapter(chapter: Path, *, runs_experiment: bool) -> None:
    outputs, variables = run_example(chapter)
    for name, picture in draw_pictures(chapter, variables).items():
        (COURSE_DIRECTORY / name).write_text(picture, "utf-8")
    experiment, start_time = read_cells(chapter)[1], time.perf_counter()
    outputs.append(run_code(experiment.code, {}) if runs_experiment else experiment.output)
    if runs_experiment:
        print(f"{chapter.name}: the experiment took {time.perf_counter() - start_time:.1f} s")
    text = CELL_PATTERN.sub(
        lambda cell: f"```python\n{cell['code']}```\n```text\n{outputs.pop(0)}```", chapter.read_text("utf-8")
    )
    chapter.write_text(text, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("numbers", nargs="*", type=int, metavar="CHAPTER_NUMBER")
    parser.add_argument("--experiments", action="store_true", help="also run the experiments, and time them")
    arguments = parser.parse_args()
    for number, path in enumerate(CHAPTERS, 1):
        if number in (arguments.numbers or [number]):
            update_chapter(path, runs_experiment=arguments.experiments)
