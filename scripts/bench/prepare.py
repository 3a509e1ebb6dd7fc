"""Time `prepare` beside a bare tiktoken script and datatrove, and measure how it and the loader scale.

    MINIGPT_CORPORA=path/to/corpora python scripts/bench/prepare.py [tiktoken datatrove many one tiny loader]

Every time is that of a whole process, start-up included. datatrove needs an older xxhash than minigpt may
have, so it is installed into an environment of its own, unless DATATROVE_PYTHON names a Python that has it.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import get_corpus_path, measure_peak_memory, print_hardware, print_header, print_row

from minigpt.tokenizer import load_gpt2
from minigpt.tokenizer.parallel import get_worker_count

CORES = get_worker_count()
# A generated file, the words in each line, and its sizes in MB. Tiny documents show what each one costs.
SHAPES = {
    "many": ("many.jsonl", 80, (100, 1000)),
    "one": ("one.txt", 80, (100, 1000)),
    "tiny": ("tiny.jsonl", 6, (250, 500)),
}

# At its best: the ranks unpickled, numpy output, and enough documents a task to keep the threads busy.
TIKTOKEN = """
import json, os, pickle, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import numpy as np, tiktoken
source, out, ranks = map(Path, sys.argv[1:])
pattern, ranks = pickle.loads(ranks.read_bytes())
gpt2 = tiktoken.Encoding("gpt2", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
end = np.array([50256], dtype=np.uint32)
def encode(texts):
    ids = [part for text in texts for part in (gpt2.encode_to_numpy(text, disallowed_special=()), end)]
    return np.concatenate(ids).astype(np.uint16)
def tasks():
    for path in sorted(source.iterdir()):
        if path.suffix == ".txt":
            yield [path.read_text(encoding="utf-8-sig")]
        else:
            with path.open(encoding="utf-8") as file:
                while lines := file.readlines(2**19):
                    yield [json.loads(line)["text"] for line in lines]
out.mkdir()
with ThreadPoolExecutor(os.cpu_count()) as pool, (out / "tokens.bin").open("wb") as file:
    print(sum(file.write(ids.data) for ids in pool.map(encode, tasks())) // 2)
"""
# The form of GPT-2's pattern that tiktoken itself uses, which its regex engine runs faster.
TIKTOKEN_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"

# At its best: words split on white space rather than by spaCy, minigpt's number of hashes, no shuffling.
DATATROVE = """
import os, sys
from pathlib import Path
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.utils.hashing import HashConfig
from datatrove.utils.word_tokenizers import WordTokenizer
class Words(WordTokenizer):
    def word_tokenize(self, text): return text.split()
    sent_tokenize = span_tokenize = None
source, out, tokenizer = sys.argv[1:]
cores = os.cpu_count()
config = minhash.MinhashConfig(num_buckets=16, hashes_per_bucket=4, hash_config=HashConfig(hash_fc="xxhash"))
stages = [
    ([JsonlReader(source), minhash.MinhashDedupSignature(f"{out}/1", config, language=Words())], cores),
    ([minhash.MinhashDedupBuckets(f"{out}/1", f"{out}/2", config=config)], 16),
    ([minhash.MinhashDedupCluster(f"{out}/2", f"{out}/3", config)], 1),
    ([JsonlReader(source), minhash.MinhashDedupFilter(f"{out}/3"),
      DocumentTokenizer(f"{out}/4", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)], cores),
]
for index, (steps, tasks) in enumerate(stages):
    LocalPipelineExecutor(
        steps, tasks, min(tasks, cores), logging_dir=f"{out}/log{index}", start_method="fork"
    ).run()
print(sum(path.stat().st_size for path in Path(out, "4").glob("*.ds")) // 2)
"""

# Memory that is resident and not a mapped file, which leaves out the page cache.
LOADER = """
import sys, time, psutil
from minigpt.data import Dataset, Windows
def own_memory():
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)
windows = Windows(Dataset.open(sys.argv[1]).split("train"), 1024, sampling="sequential", seed=0)
start, samples = time.perf_counter(), []
for step, first in enumerate(range(0, windows.per_epoch, 32)):
    windows.batch(first, 32)
    if step % 100 == 0:
        samples.append(own_memory())
print(time.perf_counter() - start, samples[0], samples[len(samples) // 10], max(samples))
"""


def read_novels() -> dict[str, bytes]:
    """Each novel's file, by name."""
    with tarfile.open(get_corpus_path("novels.tar.bz2"), "r|bz2") as archive:
        return {Path(info.name).name: file.read() for info in archive if (file := archive.extractfile(info))}


def decode_text(file: bytes) -> str:
    return file.decode("utf-8-sig").replace("\r\n", "\n")


def split_short_documents(books: list[str], size: int = 500) -> Iterator[str]:
    """The books cut at the first line end after every `size` characters."""
    for book in books:
        start = 0
        while start < len(book):
            stop = book.find("\n", start + size) + 1 or len(book)
            yield book[start:stop]
            start = stop


def write_jsonl(directory: Path, documents: list[str]) -> Path:
    """One file for each core, since that is how datatrove divides its work."""
    directory.mkdir()
    for core in range(CORES):
        lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents[core::CORES])
        (directory / f"{core}.jsonl").write_text("".join(lines), encoding="utf-8")
    return directory


def build_prepare_command(source: Path, out: Path, **settings: str) -> list[object]:
    sets = [f"--set={key}={value}" for key, value in settings.items()]
    return [sys.executable, "-m", "minigpt", "prepare", source, "-o", out, "--json", *sets]


def run_command(command: list[object]) -> tuple[float, str]:
    """The seconds that a command takes, and what it prints."""
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.perf_counter() - start, done.stdout


def get_datatrove_python() -> str:
    if named := os.environ.get("DATATROVE_PYTHON"):
        return named
    python = Path(sys.prefix, "datatrove", "Scripts" if os.name == "nt" else "bin", "python")
    run_command([sys.executable, "-m", "venv", python.parents[1]])
    run_command([python, "-m", "pip", "install", "datatrove[io,processing]==0.10.1", "tokenizers<1"])
    return str(python)


def run_comparison(scratch_directory: Path, peers: list[str]) -> None:
    files, out = read_novels(), scratch_directory / "out"
    (scratch_directory / "novels").mkdir()
    for name, content in files.items():
        (scratch_directory / "novels" / name).write_bytes(content)
    books = [decode_text(content) for content in files.values()]
    short = list(split_short_documents(books))
    pages = write_jsonl(scratch_directory / "short", short)
    gpt2 = load_gpt2()
    gpt2.save(scratch_directory / "gpt2.json")
    ranks = {gpt2.get_token_bytes(id): id for id in range(gpt2.vocab_size - 1)}
    (scratch_directory / "ranks").write_bytes(pickle.dumps((TIKTOKEN_PATTERN, ranks)))

    print_header("corpus", "settings", "minigpt", "peer", "its time", "speed", "tokens", "its tokens")
    for label, source, as_jsonl in [
        (
            f"{len(books)} novels",
            scratch_directory / "novels",
            write_jsonl(scratch_directory / "books", books),
        ),
        (f"{len(short):,} short documents", pages, pages),
    ]:
        for peer in peers:
            if peer == "tiktoken":
                peer_command = [sys.executable, "-c", TIKTOKEN, source, out, scratch_directory / "ranks"]
                cases = [{"data.dedup": "exact"}, {"data.dedup": "exact", "data.leak_words": "0"}]
            else:
                peer_command = [
                    get_datatrove_python(),
                    "-c",
                    DATATROVE,
                    as_jsonl,
                    out,
                    scratch_directory / "gpt2.json",
                ]
                cases = [{"data.dedup": "near"}]
            commands = [
                peer_command,
                *(build_prepare_command(source, out, **case, **{"tokenizer.kind": "gpt2"}) for case in cases),
            ]
            (theirs, their_tokens), *results = measure_fastest_runs(
                commands, out, 4 if peer == "tiktoken" else 1
            )
            for case, (ours, printed) in zip(cases, results, strict=True):
                settings = " ".join(f"`{key}={value}`" for key, value in case.items())
                times = [f"{ours:.2f} s", peer, f"{theirs:.2f} s", f"{theirs / ours:.1f}x"]
                tokens = [sum(json.loads(printed)["tokens"].values()), int(their_tokens)]
                print_row([label, settings, *times, *(f"{count:,}" for count in tokens)])
    print()


def measure_fastest_runs(commands: list[list[object]], out: Path, rounds: int) -> list[tuple[float, str]]:
    """The best run of each command. Runs are interleaved, so that drift in machine speed affects all."""
    results = []
    for command in commands * rounds:
        results.append(run_command(command))
        shutil.rmtree(out)
    return [min(results[index :: len(commands)]) for index in range(len(commands))]


def generate_corpus(path: Path, size: int, line_words: int) -> None:
    """Lines of made-up words, drawn from a million by Zipf's law. In JSONL, each is a document."""
    rng = np.random.default_rng(0)
    words = rng.integers(ord("a"), ord("z") + 1, (1_000_000, 12), dtype=np.uint8)
    lengths = rng.integers(2, 11, len(words))
    words[np.arange(12) > lengths[:, None]] = 0
    words[np.arange(len(words)), lengths] = ord(" ")
    head, tail = (b'{"text": "', b'"}\n') if path.suffix == ".jsonl" else (b"", b"\n")
    with path.open("wb") as file:
        while file.tell() < size:
            ranks = (len(words) ** rng.random((5000, line_words))).astype(int) - 1
            lines = (head + line.tobytes() + tail for line in words[ranks])
            file.write(b"".join(lines).replace(b"\0", b""))


def measure_scaling(scratch_directory: Path, shapes: list[str]) -> None:
    print_header("input", "size", "documents", "time", "for each 100 MB", "peak memory")
    for shape, megabytes in ((name, size) for name in shapes for size in SHAPES[name][2]):
        source = scratch_directory / SHAPES[shape][0]
        generate_corpus(source, megabytes * 10**6, SHAPES[shape][1])
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(
                run_command,
                build_prepare_command(source, scratch_directory / "out", **{"tokenizer.vocab_size": "8192"}),
            )
            peak = measure_peak_memory(job.done)
        seconds, printed = job.result()
        sizes = [f"{megabytes:,} MB", f"{json.loads(printed)['documents']['kept']:,}"]
        times = [f"{seconds:.1f} s", f"{seconds / megabytes * 100:.1f} s"]
        print_row([source.name, *sizes, *times, f"{peak / 1e6:,.0f} MB"])
        source.unlink()
        shutil.rmtree(scratch_directory / "out")
    print()


def measure_loader(scratch_directory: Path, tokens: int = 500_000_000) -> None:
    ids = np.random.default_rng(0).integers(50_257, size=tokens // 100, dtype=np.uint16)
    (scratch_directory / "tokens").mkdir()
    ids.tofile(scratch_directory / "tokens" / "val.bin")
    with (scratch_directory / "tokens" / "train.bin").open("wb") as file:
        file.writelines([ids.data] * 100)
    run_command(
        build_prepare_command(
            scratch_directory / "tokens", scratch_directory / "run", **{"tokenizer.kind": "gpt2"}
        )
    )
    seconds, *memory = map(
        float, run_command([sys.executable, "-c", LOADER, scratch_directory / "run" / "data"])[1].split()
    )
    print_header("tokens", "tokens a second", "own memory, first batch", "after a tenth", "peak")
    print_row(
        [f"{tokens:,}", f"{tokens / seconds / 1e6:,.0f}M", *(f"{size / 1e6:.1f} MB" for size in memory)]
    )


if __name__ == "__main__":
    selected = sys.argv[1:] or ["tiktoken", "datatrove", *SHAPES, "loader"]
    print_hardware()
    with tempfile.TemporaryDirectory() as directory:
        if peers := [peer for peer in selected if peer in ("tiktoken", "datatrove")]:
            run_comparison(Path(directory), peers)
        if shapes := [shape for shape in selected if shape in SHAPES]:
            measure_scaling(Path(directory), shapes)
        if "loader" in selected:
            measure_loader(Path(directory))
