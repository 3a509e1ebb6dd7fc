import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import pre_tokenizers

import minigpt
from minigpt.errors import UserError
from minigpt.export import export_model
from minigpt.export.vocabulary import LLAMA_CPP_PATTERNS
from minigpt.model.store import save_model
from minigpt.tokenizer import Tokenizer
from tests.small_models import (
    ENGLISH,
    FAMILY_SHAPES,
    SCRIPTS,
    SHAPES,
    build_random_model,
    compute_logits,
    generate_greedy_ids,
    get_tokenizer,
    get_trained_model,
    save_small_model,
)

MIXED = "".join(SCRIPTS.values())


def export_gguf(tmp_path, model, kind="bpe", dtype="auto"):
    export_model(
        save_small_model(tmp_path / "model", model, kind), to="gguf", out=tmp_path / "model.gguf", dtype=dtype
    )
    return tmp_path / "model.gguf"


def run_llama_cpp(program, path, *options, text):
    if not shutil.which(program):
        pytest.skip(f"llama.cpp's {program} is not on PATH")
    prompt = path.with_name("prompt.txt")
    prompt.write_bytes(text.encode())
    command = [program, "-m", path, "-f", prompt, "--no-escape", *map(str, options)]
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.decode(errors="replace")


def tokenize_with_llama_cpp(path, text):
    return json.loads(run_llama_cpp("llama-tokenize", path, "--ids", "--no-parse-special", text=text))


def compute_llama_cpp_logits(path, prompt):
    options = ["--save-logits", "--logits-output-dir", path.parent, "-t", 1, "--no-warmup"]
    run_llama_cpp("llama-debug", path, *options, text=prompt)
    return np.fromfile(path.with_name("llamacpp-model.bin"), np.float32)


def generate_with_llama_cpp(path, prompt, count):
    options = ["-n", count, "--temp", 0, "-t", 1, "-no-cnv", "--no-display-prompt", "--no-warmup"]
    # On a busy machine its output sometimes is truncated. A complete one ends with a blank line.
    outputs = (run_llama_cpp("llama-completion", path, *options, text=prompt) for _ in range(10))
    return next(output for output in outputs if output.endswith("\n\n"))


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [(shape, "f16", 0.03) for shape in SHAPES | FAMILY_SHAPES] + [(shape, "q8_0", 0.3) for shape in SHAPES],
)
def test_llama_cpp_gives_the_same_logits_and_greedy_text(tmp_path, shape, dtype, tolerance):
    model, ids = get_trained_model(shape), get_tokenizer().encode(ENGLISH)
    path = export_gguf(tmp_path, model, dtype=dtype)
    prompt = get_tokenizer().decode(ids[:80])
    expected = compute_logits(model, get_tokenizer().encode(prompt))[-1]
    np.testing.assert_allclose(compute_llama_cpp_logits(path, prompt), expected, atol=tolerance)
    prompt = get_tokenizer().decode(ids[:10])
    expected = get_tokenizer().decode(generate_greedy_ids(model, get_tokenizer().encode(prompt), 70))
    assert generate_with_llama_cpp(path, prompt, 70).rstrip() == expected.rstrip()


@pytest.mark.parametrize("kind", ["bpe", "hf", "bytes", "char", "char-documents"])
def test_llama_cpp_gives_the_same_ids(tmp_path, kind):
    path, text = export_gguf(tmp_path, build_random_model("modern", kind), kind), MIXED + ENGLISH[:3000]
    assert tokenize_with_llama_cpp(path, text) == get_tokenizer(kind).encode(text)


def test_llama_cpp_continues_a_character_model(tmp_path):
    model, chars = get_trained_model("modern", "char"), get_tokenizer("char")
    expected = chars.decode(generate_greedy_ids(model, chars.encode(ENGLISH[:10]), 70))
    assert (
        generate_with_llama_cpp(export_gguf(tmp_path, model, "char"), ENGLISH[:10], 70).rstrip()
        == expected.rstrip()
    )


@pytest.mark.parametrize("kind", ["char", "char-documents"])
def test_llama_cpp_skips_characters_that_a_char_model_lacks(tmp_path, kind):
    path = export_gguf(tmp_path, build_random_model("modern", kind), kind)
    # Each UTF-8 length. The last three share leading bytes with characters of the vocabulary.
    prompt = "The\x07 Жvaॐl仍u🙃e"
    assert generate_with_llama_cpp(path, prompt, 10) == generate_with_llama_cpp(path, "The value", 10)
    assert tokenize_with_llama_cpp(path, prompt) == get_tokenizer(kind).encode("The value")


@pytest.mark.parametrize(("block_size", "options"), [(96, []), (300, []), (96, ["--context-shift"])])
def test_llama_cpp_generates_past_the_context_of_a_gpt2_model(tmp_path, block_size, options):
    model = build_random_model("gpt2", "char", block_size=block_size)
    path, prompt = export_gguf(tmp_path, model, "char"), ENGLISH[:block_size]
    run_llama_cpp(
        "llama-completion", path, "-n", 600, "-t", 1, "-no-cnv", *options, text="The"
    )  # asserts exit 0
    expected = compute_logits(model, get_tokenizer("char").encode(prompt))[-1]
    np.testing.assert_allclose(compute_llama_cpp_logits(path, prompt), expected, atol=0.03)


@pytest.mark.parametrize(("width", "heads", "f16_count"), [(48, 2, 14), (96, 3, 0)])
def test_any_width_exports_to_q8_0(tmp_path, capsys, width, heads, f16_count):
    model = build_random_model("modern-untied", n_embd=width, n_head=heads)
    path = export_gguf(tmp_path, model, dtype="q8_0")
    assert sum(tensor.tensor_type.name == "F16" for tensor in gguf.GGUFReader(path).tensors) == f16_count
    assert (f"{f16_count} matrices stay F16" in capsys.readouterr().err) == (f16_count > 0)
    expected = compute_logits(model, get_tokenizer().encode(ENGLISH[:150]))[-1]
    np.testing.assert_allclose(compute_llama_cpp_logits(path, ENGLISH[:150]), expected, atol=0.05)


def save_with_patterns(directory, patterns, ignore_merges):
    """A byte-level tokenizer whose merges cross every split, so that a wrong pattern shows in the ids."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.train_from_iterator(list(SCRIPTS.values()) * 2, 500, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, backend.pre_tokenizer])
    backend.model.ignore_merges = ignore_merges
    backend.add_special_tokens(["<|endoftext|>"])
    source_tokenizer = Tokenizer(backend)
    model = build_random_model(vocab_size=source_tokenizer.vocab_size)
    save_model(directory, model.config, model.state_dict(), source_tokenizer, {})
    return source_tokenizer


@pytest.mark.parametrize("patterns", LLAMA_CPP_PATTERNS, ids=LLAMA_CPP_PATTERNS.get)
def test_each_named_pattern_is_the_one_llama_cpp_knows_by_that_name(tmp_path, patterns):
    source_tokenizer = save_with_patterns(tmp_path / "model", *patterns)
    export_model(tmp_path / "model", to="gguf", out=tmp_path / "model.gguf")
    assert tokenize_with_llama_cpp(tmp_path / "model.gguf", MIXED) == source_tokenizer.encode(MIXED)


def test_a_pattern_without_a_name_is_refused(tmp_path):
    save_with_patterns(tmp_path / "model", [r"\w+"], False)
    with pytest.raises(UserError, match="--to hf"):
        export_model(tmp_path / "model", to="gguf", out=tmp_path / "model.gguf")


def test_the_file_names_its_pattern_and_replaces_an_earlier_export(tmp_path):
    export_gguf(tmp_path, build_random_model("modern"))
    model = get_trained_model("gpt2-untied-unbiased")
    reader = gguf.GGUFReader(export_gguf(tmp_path, model, dtype="Q8_0"))
    assert reader.fields["general.architecture"].contents() == "gpt2"
    assert reader.fields["tokenizer.ggml.pre"].contents() == "qwen35"
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    kinds = [tensors[f"blk.0.{name}.weight"].tensor_type.name for name in ("ffn_up", "ffn_down", "ffn_norm")]
    assert kinds == ["Q8_0", "F16", "F32"]  # rows of 72 are not a multiple of 32
    head = gguf.dequantize(tensors["output.weight"].data, gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_allclose(head, model.head.weight.detach(), atol=2e-3)


def test_the_model_that_auto_makes_runs_in_transformers_and_llama_cpp(tmp_path, prose):
    import transformers

    settings = {"model.n_embd": 96, "train.max_steps": 120, "train.batch_size": 8}
    run = minigpt.fit(prose, out=tmp_path / "run", settings=settings)
    lm = minigpt.load(run.folder, precision="fp32", device="cpu")
    ids = lm.tokenizer.encode(prompt := "The value of the expression is")
    expected = compute_logits(lm.model, ids)
    export_model(run.folder, to="hf", out=(directory := tmp_path / "hf"))
    actual = transformers.AutoModelForCausalLM.from_pretrained(directory)(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(actual.detach(), expected, atol=1e-4, rtol=0)
    exported = transformers.AutoTokenizer.from_pretrained(directory, split_special_tokens=True)
    assert exported(MIXED).input_ids == lm.tokenizer.encode(MIXED)
    export_model(run.folder, to="gguf", out=(path := tmp_path / "model.gguf"))
    assert tokenize_with_llama_cpp(path, MIXED) == lm.tokenizer.encode(MIXED)
    np.testing.assert_allclose(compute_llama_cpp_logits(path, prompt), expected[-1], atol=0.03)
    compared_count = 0
    for start in (prompt, "A class", "When the function", "If an exception", "Note that", "Assignment"):
        generated = generate_greedy_ids(lm.model, ids := lm.tokenizer.encode(start), 40)
        best = compute_logits(lm.model, ids + generated)[len(ids) - 1 : -1].topk(2).values
        # Up to the first near tie, which F16 rounding may reverse.
        if unambiguous_count := int((best[:, 0] - best[:, 1] > 0.02).cumprod(0).sum()):
            assert (
                generate_with_llama_cpp(path, start, unambiguous_count).rstrip()
                == lm.tokenizer.decode(generated[:unambiguous_count]).rstrip()
            )
        compared_count += unambiguous_count
    assert compared_count >= 20
