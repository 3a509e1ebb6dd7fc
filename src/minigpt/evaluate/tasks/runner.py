"""Running a task: from its questions to prompts, and from the model's outputs to predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minigpt.config.limits import MAX_SAMPLE_TOKENS
from minigpt.console import create_progress_bar
from minigpt.device import get_dtype_name
from minigpt.errors import UserError
from minigpt.evaluate.tasks.answers import expects_single_line, matches_answer
from minigpt.evaluate.tasks.files import EvalTask, TaskRow, locate_errors
from minigpt.evaluate.tasks.layouts import QUESTION_LABEL, Question, format_question_prompt, join_continuation
from minigpt.evaluate.tasks.likelihood import Request, compute_likelihoods
from minigpt.evaluate.tasks.metrics import Prediction
from minigpt.model import GPT
from minigpt.model.custom import is_custom_model
from minigpt.model.ops.linear import get_matmul_dtype
from minigpt.sample import LanguageModel, SamplingParams
from minigpt.sample.chat import encode_recent_turns
from minigpt.sample.language_model import get_start_id
from minigpt.sample.sequence import SequenceState
from minigpt.tokenizer import Tokenizer
from minigpt.tokenizer.chat_template import count_common_prefix


@dataclass(frozen=True)
class TaskOptions:
    limit: int | None = None
    """Score at most this many rows, evenly spaced."""
    shots: int = 0
    """The first rows are few-shot examples, and are not scored. Minimal pairs have no prompt for them."""
    max_tokens: int = 256
    """Of a generated answer."""
    chat: bool = True
    """Generate answers through the chat template, if the model has one."""

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise UserError(f"--limit must be at least 1, but is {self.limit}.")
        if self.shots < 0:
            raise UserError(f"--shots must be at least 0, but is {self.shots}.")
        if not 1 <= self.max_tokens <= MAX_SAMPLE_TOKENS:
            raise UserError(
                f"--max-tokens must be from 1 to {MAX_SAMPLE_TOKENS:,}, but is {self.max_tokens}."
            )


class _EncodedRow(NamedTuple):
    """`context` with any one of `continuations` fits the model. A generated answer has no continuations."""

    row: TaskRow
    context: list[int]
    continuations: list[list[int]]
    cropped: bool


class TaskRunner:
    """The constructor tokenizes the task, so that a bad row fails early and training tokenizes it once."""

    def __init__(self, task: EvalTask, tokenizer: Tokenizer, block_size: int, options: TaskOptions) -> None:
        self.task, self.tokenizer, self.block_size, self.options = task, tokenizer, block_size, options
        self.uses_chat = task.kind == "generation" and options.chat and bool(tokenizer.chat_template)
        shot_count = 0 if task.kind == "minimal_pairs" else options.shots
        if not (rows := task.rows[shot_count:]):
            raise UserError(
                f"--shots {shot_count} leaves none of the {len(task.rows):,} rows of {task.source} to score."
            )
        self._examples = [row.question for row in task.rows[:shot_count]]
        self._few_shot_prefix = ""
        for row in task.rows[:shot_count]:
            text = join_continuation(
                self._format_context(row.question), row.question.choices[row.question.label]
            )
            self._few_shot_prefix += f"{text}\n\n"
        row_count = min(options.limit or len(rows), len(rows))
        self.rows: list[_EncodedRow] = []
        for row in (rows[index * len(rows) // row_count] for index in range(row_count)):
            with locate_errors(task.source, row.line):
                self.rows.append(
                    self._encode_prompt(row) if task.kind == "generation" else self._encode_choices(row)
                )

    def predict_rows(self, model: GPT, *, rank: int = 0, world_size: int = 1) -> list[Prediction]:
        """This rank's share of the predictions, on the model's device and under the caller's autocast."""
        predict = self._generate_answers if self.task.kind == "generation" else self._score_choices
        rows = self.rows[rank::world_size]
        return predict(model, rows) if rows else []

    def _format_context(self, question: Question) -> str:
        return (
            format_question_prompt(question.context) if self.task.kind == "generation" else question.context
        )

    def _encode_choices(self, row: TaskRow) -> _EncodedRow:
        """A long context is truncated on the left, equally for all choices."""
        tokenizer, text, choices = (
            self.tokenizer,
            self._few_shot_prefix + row.question.context,
            row.question.choices,
        )
        if self.task.kind == "hellaswag":  # its published scores tokenize the endings separately
            context = tokenizer.encode_with_bos(text)
            continuations = [tokenizer.encode(" " + choice) for choice in choices]
        else:
            # White space at the junction, and any token that spans it, belongs to the continuations.
            context = tokenizer.encode_with_bos(text.rstrip())
            sequences = [tokenizer.encode_with_bos(join_continuation(text, choice)) for choice in choices]
            context = context[: min(count_common_prefix(context, ids) for ids in sequences)]
            continuations = [ids[len(context) :] for ids in sequences]
        if not all(continuations):
            raise UserError(f"the tokenizer gives no token for {choices[continuations.index([])]!r:.60}.")
        context, window = context or [get_start_id(tokenizer)], self.block_size + 1
        longest = max(map(len, continuations))
        # A long choice may take half the window from the context; beyond that it is truncated on the right.
        length = min(len(context), max(window - longest, self.block_size // 2, 1))
        continuations = [ids[: window - length] for ids in continuations]
        return _EncodedRow(row, context[-length:], continuations, len(context) + longest > window)

    def _encode_prompt(self, row: TaskRow) -> _EncodedRow:
        if self.uses_chat:
            texts = [text for each in self._examples for text in (each.context, each.choices[0])]
            messages = [
                {"role": "assistant" if index % 2 else "user", "content": text}
                for index, text in enumerate([*texts, row.question.context])
            ]
            ids, dropped_count = encode_recent_turns(
                self.tokenizer, messages, self.block_size, self.options.max_tokens
            )
        else:
            text = self._few_shot_prefix + self._format_context(row.question)
            ids, dropped_count = self.tokenizer.encode_with_bos(text), 0
        return _EncodedRow(row, ids[-self.block_size :], [], dropped_count > 0 or len(ids) > self.block_size)

    def _score_choices(self, model: GPT, rows: Sequence[_EncodedRow]) -> list[Prediction]:
        requests = [Request(each.context + ids, len(ids)) for each in rows for ids in each.continuations]
        likelihoods = compute_likelihoods(model, requests, self.task.name)
        predictions, kind, start = [], self.task.kind, 0
        for row, _, continuations, cropped in rows:
            scores, question = likelihoods.log_likelihoods[start : start + len(continuations)], row.question
            correct, correct_norm = _is_best_choice(scores, question.label), None
            if kind == "last_word":
                correct = bool(likelihoods.is_greedy[start])
            elif kind != "minimal_pairs":  # the length is in tokens for HellaSwag, and else in characters
                lengths = [len(each) for each in (continuations if kind == "hellaswag" else question.choices)]
                correct_norm = _is_best_choice(scores / lengths, question.label)
            predictions.append(Prediction(row, correct, cropped, correct_norm, scores.tolist()))
            start += len(continuations)
        return predictions

    def _generate_answers(self, model: GPT, rows: Sequence[_EncodedRow]) -> list[Prediction]:
        """Greedy decoding. Past the end of the context, the engine slides its window."""
        sequences, rng = [], np.random.default_rng(0)
        for each in rows:
            stop = [QUESTION_LABEL, *["\n"] * expects_single_line(each.row.question.choices)]
            params = SamplingParams(
                temperature=0, max_tokens=self.options.max_tokens, stop=[] if self.uses_chat else stop
            )
            sequences.append(SequenceState("", each.context, params, rng))
        precision = "fp32" if is_custom_model(model) else get_dtype_name(get_matmul_dtype(model.head.weight))
        engine = LanguageModel(model, self.tokenizer, precision=precision).create_engine()
        with create_progress_bar(self.task.name, len(rows), unit="row", delay=2) as bar:
            for event in engine.generate_tokens(sorted(sequences, key=lambda each: each.prompt_length)):
                bar.update(event.sequence.sample.finish is not None)
        return [
            Prediction(
                each.row,
                correct=any(
                    matches_answer(sequence.sample.text, answer) for answer in each.row.question.choices
                ),
                cropped=each.cropped or len(sequence.ids) > self.block_size + 1,
                text=sequence.sample.text,
            )
            for each, sequence in zip(rows, sequences, strict=True)
        ]


def _is_best_choice(scores: np.ndarray, label: int) -> bool:
    return bool(np.isfinite(scores).all() and scores.argmax() == label)
