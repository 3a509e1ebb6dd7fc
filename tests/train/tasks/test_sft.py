import json
import sys

import pytest
import torch
from safetensors.torch import load_file

import minigpt
from minigpt import UserError
from minigpt.data.conversations.packing import Example, pack_groups
from minigpt.model.hf import llama
from minigpt.model.store import load_model, save_model
from minigpt.run_directory import RunDirectory
from minigpt.train.objectives import LanguageModelingObjective
from minigpt.train.planning import conversations as planning
from tests.chat_models import build_finetune_options, build_messages, save_chat_model, write_conversations
from tests.processes import run_on_two_ranks, start_cli, wait_for_exit
from tests.small_models import build_random_model, save_small_model


@pytest.fixture
def base(tmp_path):
    return save_chat_model(tmp_path / "base")


@pytest.fixture
def rows(tmp_path):
    return write_conversations(tmp_path / "rows.jsonl")


def load_weights(options):
    return load_file(options["out"] / "model/model.safetensors")


def test_the_loss_and_gradients_match_trl(tmp_path):
    import datasets
    import trl

    stored = load_model(save_chat_model(tmp_path / "base", "bos"))
    minigpt.export_model(tmp_path / "base", to="hf", out=tmp_path / "hf")
    conversations = [
        build_messages(f"The {'name ' * index}is", "a value " * index + "set") for index in range(4)
    ]
    dataset = datasets.Dataset.from_list(
        [{"prompt": each[:1], "completion": each[1:]} for each in conversations]
    )
    config = trl.SFTConfig(
        tmp_path / "trl", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    trainer = trl.SFTTrainer(str(tmp_path / "hf"), config, train_dataset=dataset)
    expected_loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    expected_loss.backward()

    examples = []
    for messages in conversations:
        ids, is_target = map(torch.tensor, stored.tokenizer.encode_chat_for_training(messages))
        examples.append(Example(ids[:-1].numpy(), ids.where(is_target, -100)[1:].numpy()))
    objective, batch = LanguageModelingObjective(stored.model.train()), pack_groups([examples], 512, 8)
    loss = objective(batch.map_arrays(torch.from_numpy))[0] / objective.count_targets(batch)
    loss.backward()
    assert loss.item() == pytest.approx(expected_loss.item(), abs=1e-5)
    gradients = {name: weight.grad for name, weight in stored.model.named_parameters()}
    expected = {name: weight.grad for name, weight in trainer.model.named_parameters()}
    torch.testing.assert_close(
        llama.export_weights(gradients, stored.model.config), expected, atol=1e-5, rtol=1e-3
    )


def test_a_pretrained_model_learns_to_answer_in_turns_and_to_stop(tmp_path, prose, small, rows):
    pretraining = small(arch="modern", n_embd=64, block_size=32, kind="bpe", vocab_size=400, max_steps=30)
    minigpt.run(prose, **pretraining)
    result = minigpt.finetune(
        pretraining["out"], rows, **build_finetune_options(tmp_path / "tuned", max_steps=90, eval_interval=90)
    )
    assert (result.method, result.lora_rank) == ("sft", 0) and result.val_loss < result.initial_val_loss / 4
    model, messages = minigpt.load(result.folder), build_messages("value and 100", system="Be exact.")
    reply = model.chat(messages, temperature=0)
    assert reply.startswith("It is ") and reply.endswith(".") and len(reply) < 20
    messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Why"}]
    assert model.chat(messages, temperature=0) == "It is set."
    page = result.report.read_text()
    assert "Replies before and after" in page and "<mark>It is " in page


def test_eval_and_inspect_work_on_the_run_and_on_rows(tmp_path, base, rows):
    options = build_finetune_options(tmp_path / "run")
    options["settings"]["data.test_fraction"] = 0.2
    result = minigpt.finetune(base, rows, lora_rank=2, **options)
    assert minigpt.evaluate_model(result.folder, precision="fp32").loss == pytest.approx(
        result.val_loss, abs=1e-5
    )
    summary = minigpt.inspect(result.folder)
    token_counts = summary.data["trained_tokens"]
    assert minigpt.evaluate_model(result.folder, split="test").tokens == token_counts["test"]
    assert minigpt.evaluate_model(result.folder, rows).tokens == sum(token_counts.values())
    preview = minigpt.inspect(rows, out=tmp_path / "new", settings={"train.init_from": base})
    assert "⟦It is " in summary.text and "⟦It is " in preview.text and not (tmp_path / "new").exists()
    with pytest.raises(UserError, match=r"train\.init_from=MODEL"):
        minigpt.inspect(rows)


@pytest.mark.parametrize(
    ("lora_rank", "parallel"),
    [
        (0, "ddp"),
        (4, "fsdp"),
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in ((4, "ddp"), (0, "fsdp"))),
    ],
)
def test_micro_batches_and_ranks_change_nothing(tmp_path, rows, metrics, lora_rank, parallel):
    base = save_small_model(tmp_path / "base", build_random_model("llama"))
    one = build_finetune_options(tmp_path / "one")
    two = build_finetune_options(
        tmp_path / "two", micro_batch_size=3, parallel=parallel, activation_checkpointing=True
    )
    minigpt.finetune(base, rows, lora_rank=lora_rank, **one)
    run_on_two_ranks(minigpt.finetune, base, rows, lora_rank=lora_rank, **two)
    for column in ("loss", "grad_norm", "val_loss"):
        assert metrics(two, column) == pytest.approx(metrics(one, column), rel=1e-3), column


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("lora_rank", [pytest.param(0, marks=pytest.mark.slow), 4])
def test_a_killed_fine_tune_resumes_to_the_same_weights(
    tmp_path, base, rows, command, metrics, wait_until, lora_rank
):
    settings = {"max_steps": 24, "eval_interval": 12, "checkpoint_interval": 3, "precision": "bf16"}
    expected, killed = (
        build_finetune_options(tmp_path / name, **settings) for name in ("expected", "killed")
    )

    def start_run(options):
        return start_cli(command("finetune", base, options, str(rows), f"--lora-rank={lora_rank}"))

    process = start_run(killed)
    wait_until(lambda: len(metrics(killed)) > 8 or not process.is_alive())
    process.kill()
    process.join()
    assert 8 < len(metrics(killed)) <= 24
    assert [wait_for_exit(start_run(options)) for options in (expected, killed)] == [0, 0]
    torch.testing.assert_close(load_weights(killed), load_weights(expected), atol=0, rtol=0)
    assert metrics(killed, "loss") == metrics(expected, "loss")
    names = load_file(RunDirectory(killed["out"]).list_checkpoints()[0])
    assert all("lora_" in name for name in names) == bool(lora_rank)


def test_a_run_does_not_change_with_its_base_model_or_its_rows(tmp_path, base, rows):
    options = build_finetune_options(tmp_path / "run")
    minigpt.finetune(base, rows, lora_rank=4, **options)
    expected, stored = load_weights(options), load_model(base)
    stored.model.final_norm.weight.data *= 2
    save_model(base, stored.model.config, stored.model.state_dict(), stored.tokenizer, {})
    with pytest.raises(UserError, match=r"base model .* has changed"):
        minigpt.finetune(base, rows, extend=True, **build_finetune_options(tmp_path / "run", max_steps=12))
    with pytest.raises(UserError, match="trained on other data"):
        minigpt.finetune(base, write_conversations(rows, 60), **options)
    torch.testing.assert_close(load_weights(options), expected, atol=0, rtol=0)


def test_new_chat_tokens_are_trained_under_lora_and_no_other_embedding_is(tmp_path, rows):
    model, options = build_random_model("llama"), build_finetune_options(tmp_path / "run", lr=2e-2)
    minigpt.finetune(save_small_model(tmp_path / "base", model), rows, lora_rank=4, **options)
    before, after = model.token_embedding.weight, load_weights(options)["token_embedding.weight"]
    assert after[: len(before)].equal(before) and len(after) == len(before) + 2
    assert ((after[len(before) :] - before.mean(0)).abs().amax(1) > 0.03).all()


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_text_is_fine_tuned_by_the_method_text(tmp_path, base, prose, lora_rank):
    result = minigpt.finetune(
        base, prose, lora_rank=lora_rank, **build_finetune_options(tmp_path / "run", batch_size=2)
    )
    assert result.method == "text" and result.val_loss < result.initial_val_loss
    assert load_model(result.folder).tokenizer.chat_template


def test_minutes_choose_the_steps_and_the_cli_prints_json(tmp_path, base, rows, command):
    arguments = command(
        "finetune", base, {"out": tmp_path / "run", "settings": {}}, str(rows), "--minutes=0.02", "--json"
    )
    assert wait_for_exit(start_cli(arguments, tmp_path / "output.txt")) == 0
    output = (tmp_path / "output.txt").read_text()
    result = json.loads(output[output.index("{") :])
    assert result["method"] == "sft" and result["steps"] >= 1 and result["examples_per_second"] > 0
    assert "lora_rank=0" in output and " lr=" in output


def test_a_job_that_exceeds_memory_is_refused_with_what_would_fit(tmp_path, base, rows, monkeypatch):
    monkeypatch.setattr(planning, "get_total_memory", lambda device: 1000)
    with pytest.raises(UserError, match=r"needs about .* Even LoRA does not fit"):
        minigpt.finetune(base, rows, out=tmp_path / "run")
    monkeypatch.setattr(
        planning, "estimate_training_bytes", lambda *_, lora_rank, **__: 900 if lora_rank else 2000
    )
    with pytest.raises(UserError, match="would fit with --lora-rank 16"):
        minigpt.finetune(base, rows, out=tmp_path / "run")
    assert not (tmp_path / "run/checkpoints").exists()
