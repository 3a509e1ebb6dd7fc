"""The content of the run page and the comparison page."""

__lazy_modules__ = ["minigpt.report.introspection"]  # only a run with a model needs torch

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from minigpt.data import normalize_text
from minigpt.data.conversations.summary import summarize_conversations
from minigpt.errors import UserError
from minigpt.report import corpus, curves
from minigpt.report.comparison import build_comparison, rank_runs
from minigpt.report.formatting import format_setting
from minigpt.report.introspection import inspect_predictions
from minigpt.report.render import render_template
from minigpt.report.replies import compare_replies
from minigpt.report.run import Run
from minigpt.report.spans import split_graphemes, tokenize_spans, truncate_spans
from minigpt.run_directory import Row
from minigpt.train.monitoring.sample_prompt import select_validation_passage

_MAX_SAMPLES = 8
_PASSAGE_TOKENS, _PROMPT_TOKENS = 192, 512


def render_run_page(run: Run, prompt: str | None) -> str:
    samples = _select_samples(run)
    if prompt is not None:
        source, text = "prompt", normalize_text(prompt)
    elif run.dataset:
        source, text = "validation", select_validation_passage(run.dataset).text
    elif run.conversations and run.conversations.metadata.held_out_samples:
        turns = run.conversations.metadata.held_out_samples[0]
        source, text = "validation", "\n\n".join(message["content"] for message in turns)
    else:
        source, text = "sample", samples[-1]["sample"].replace("\ufffd", "") if samples else ""
    return render_template(
        "run.html",
        run=run,
        charts=curves.build_run_charts(run),
        samples=samples,
        common_prefix=_find_common_prefix([row["sample"] for row in samples]),
        source=source,
        replies=compare_replies(run),
        conversations=summarize_conversations(run.conversations, 2).data if run.conversations else None,
        reading=_score_text(run, text, is_user_prompt=prompt is not None),
        tokenizations=corpus.compare_tokenizers(run.tokenizer, text) if run.tokenizer and text else {},
        dropped=corpus.read_dropped_examples(run.dataset) if run.dataset else {},
        settings={key: format_setting(value) for key, value in run.settings.items()},
    )


def render_comparison_page(runs: Sequence[Run], prompt: str | None) -> str:
    styles = {run.name: curves.get_run_style(index) for index, run in enumerate(runs)}
    metrics = list(dict.fromkeys(run.metric for run in runs))
    evaluations = [(run.name, styles[run.name], run.evaluations) for run in runs]
    return render_template(
        "comparison.html",
        runs=runs,
        ranked=rank_runs(runs),
        comparison=build_comparison(runs),
        metrics=metrics,
        styles=styles,
        charts=[chart for metric in metrics for chart in curves.build_comparison_charts(evaluations, metric)],
        samples={run.name: rows[-1] for run in runs if (rows := _select_samples(run))},
        readings={run.name: _score_text(run, normalize_text(prompt), is_user_prompt=True) for run in runs}
        if prompt
        else {},
    )


def _score_text(run: Run, text: str, *, is_user_prompt: bool) -> dict[str, Any] | None:
    """Predictions for the part of `text` that fits the context. An unusable user prompt is an error."""
    if run.stored and run.stored.score_weight is not None:
        if is_user_prompt:
            raise UserError("A reward model predicts no tokens. Leave out the prompt.")
        return None
    if run.stored is None:
        if is_user_prompt and run.facts is not None:
            raise UserError(
                f"To read the prompt, {run.name} needs model_factory={run.facts['model_factory']}. "
                "Pass it to minigpt.write_report, or leave out the prompt."
            )
        if is_user_prompt:
            raise UserError(
                f"The run {run.directory.path} has no model yet to read the prompt. "
                "Wait for its first evaluation, or leave out the prompt."
            )
        return None
    limit = min(run.stored.model.config.block_size, _PROMPT_TOKENS if is_user_prompt else _PASSAGE_TOKENS)
    spans = tokenize_spans(run.stored.tokenizer, text)
    if shown := truncate_spans(spans, limit):
        return inspect_predictions(run.stored, shown) | {"cropped": len(shown) < len(spans)}
    if is_user_prompt:
        raise UserError(f"No whole character of the prompt fits in {limit} tokens. Give another prompt.")
    return None


def _select_samples(run: Run) -> list[Row]:
    """The first, the best and the last, and more from early on, when the model changes most."""
    rows = [row for row in run.rows if row.get("sample")]
    if len(rows) <= _MAX_SAMPLES:
        return rows
    chosen = {
        n + round((len(rows) - _MAX_SAMPLES) * (n / (_MAX_SAMPLES - 1)) ** 3) for n in range(_MAX_SAMPLES)
    }
    best = (run.best or {}).get("step")
    return [row for index, row in enumerate(rows) if index in chosen or row["step"] == best]


def _find_common_prefix(texts: Sequence[str]) -> str:
    """The prompt is not stored apart from a sample, but every sample begins with it."""
    columns = zip(*map(split_graphemes, texts), strict=False) if len(texts) > 1 else ()
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
