"""Run the benchmarks that docs/benchmarks/ shows, and replace each block of figures with the new output.

A block begins with the line `<!-- scripts/benchmark STAGE ARGUMENTS -->` and ends with `<!-- end -->`.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parent
PAGES = SCRIPTS.parents[1] / "docs" / "benchmarks"
BLOCK = re.compile(r"^<!-- scripts/benchmark (.+?) -->\n(.*?)^<!-- end -->", re.MULTILINE | re.DOTALL)


def run_stage(command: str) -> str | None:
    """What the stage prints, which is also shown as it comes. None if the stage fails."""
    stage, *arguments = shlex.split(command)
    lines = []
    with subprocess.Popen(
        [sys.executable, "-u", SCRIPTS / f"{stage}.py", *arguments], stdout=subprocess.PIPE, encoding="utf-8"
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    return None if process.returncode else "".join(lines).strip()


def replace_block(page: Path, command: str, output: str) -> None:
    block = f"<!-- scripts/benchmark {command} -->\n`scripts/benchmark {command}` on {output}\n<!-- end -->"
    text = BLOCK.sub(lambda match: block if match[1] == command else match[0], page.read_text("utf-8"))
    page.write_text(text, "utf-8", newline="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="only the commands that begin with one")
    prefixes, failures = tuple(parser.parse_args().prefixes), []
    for page in sorted(PAGES.glob("*.md")):
        for command, _ in BLOCK.findall(page.read_text("utf-8")):
            if command.startswith(prefixes):
                print(f"\n## {command}\n", flush=True)
                if (output := run_stage(command)) is None:
                    failures.append(command)
                else:
                    replace_block(page, command, output)
    if failures:
        raise SystemExit(f"These stages failed, and keep their earlier figures: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
