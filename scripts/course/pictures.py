"""The pictures of docs/course/. Each function's parameters name variables of its chapter's worked example."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from svg import Canvas


def draw_pictures(chapter: Path, variables: dict[str, Any]) -> dict[str, str]:
    """By file name, the SVG of each picture that `chapter` shows. NAME.svg is drawn by draw_NAME."""
    pictures = {}
    for stem in re.findall(r"\]\(([\w-]+)\.svg\)", chapter.read_text("utf-8")):
        draw_picture = globals()[f"draw_{stem.replace('-', '_')}"]
        arguments = [variables[name] for name in inspect.signature(draw_picture).parameters]
        pictures[f"{stem}.svg"] = draw_picture(*arguments).render()
    return pictures


def _draw_matrix(
    title: str, rows: Sequence[str], columns: Sequence[str], values: Any, format_cell: Callable[[float], str]
) -> Canvas:
    left, cell_width, cell_height = 30 + 9 * max(map(len, rows)), 60, 36
    canvas = Canvas(max(left + cell_width * len(columns), 9 * len(title)) + 24, 80 + cell_height * len(rows))
    canvas.add_text(16, 20, title, "start", "title")
    for index, label in enumerate(columns):
        canvas.add_text(left + cell_width * (index + 0.5), 50, label, kind="code")
    for row, (label, row_values) in enumerate(zip(rows, values, strict=True)):
        y = 64 + cell_height * row
        canvas.add_text(left - 10, y + cell_height / 2, label, "end", "code")
        for column, value in enumerate(map(float, row_values)):
            canvas.add_cell(left + cell_width * column, y, cell_width, cell_height, format_cell(value), value)
    return canvas


def _draw_bars(panels: dict[str, tuple[Sequence[str], Sequence[float]]]) -> Canvas:
    """By title, the labels and values of bar charts that share one scale."""
    all_values = [0, *(float(value) for _, values in panels.values() for value in values)]
    top, bottom = max(all_values), min(all_values)
    scale, bar_pitch = 130 / (top - bottom), 52
    panel_width = max(200, bar_pitch * max(len(labels) for labels, _ in panels.values())) + 32
    axis_y, label_y = 60 + scale * top, 230 if bottom < 0 else 208
    canvas = Canvas(panel_width * len(panels), label_y + 22)
    for index, (title, (labels, values)) in enumerate(panels.items()):
        center = panel_width * (index + 0.5)
        left = center - bar_pitch * len(labels) / 2
        canvas.add_text(center, 20, title, kind="title")
        canvas.add_line([(left, axis_y), (2 * center - left, axis_y)])
        for column, (label, value) in enumerate(zip(labels, map(float, values), strict=True)):
            x, end_y = left + bar_pitch * (column + 0.5), axis_y - scale * value
            canvas.add_cell(x - 18, min(axis_y, end_y), 36, abs(end_y - axis_y), shade=np.sign(value))
            canvas.add_text(x, end_y + (12 if value < 0 else -12), f"{value:z.2f}".replace("-", "−"))
            canvas.add_text(x, label_y, label, kind="code")
    return canvas


def draw_tokens(merges: list[Any], stages: list[list[str]]) -> Canvas:
    canvas = Canvas(560, 22 + 38 * len(stages))
    for row, (merge, tokens) in enumerate(zip([None, *merges], stages, strict=True)):
        x, y = 140, 14 + 38 * row
        canvas.add_text(x - 14, y + 15, f"{merge.left} + {merge.right}" if merge else "bytes", "end", "code")
        for token in tokens:
            is_new = merge is not None and token == merge.left + merge.right
            canvas.add_cell(x, y, 36 * len(token) - 4, 30, token, 0.8 * is_new)
            x += 36 * len(token)
        canvas.add_text(x + 10, y + 15, f"{len(tokens)} tokens", "start")
    return canvas


def draw_batches(tokenizer: Any, ids: np.ndarray, batch: Any) -> Canvas:
    rows = {"window": ids[: batch.labels.size + 1], "inputs": batch.input_ids[0], "labels": batch.labels[0]}
    canvas, top = Canvas(500, 190), {"window": 14, "inputs": 76, "labels": 144}
    for (name, row_ids), shade in zip(rows.items(), (0, 0.6, -0.6), strict=True):
        canvas.add_text(76, top[name] + 16, name, "end")
        for column, id in enumerate(row_ids):
            x = 90 + 44 * column
            canvas.add_cell(x, top[name], 40, 32, tokenizer.decode([id]).replace(" ", "␣"), shade)
            if name == "inputs":
                canvas.add_text(x + 20, 126, "↓")
    return canvas


def draw_attention(words: list[str], weights: torch.Tensor) -> Canvas:
    title = "Weights: a query in each row, a key in each column"
    return _draw_matrix(title, words, words, weights, lambda value: f"{value:.2f}" if value else "")


def draw_loss(vocabulary: list[str], probabilities: torch.Tensor, logits: Any) -> Canvas:
    panels = {"Probability": probabilities.tolist(), "Gradient of the logit": logits.grad[0].tolist()}
    return _draw_bars({title: (vocabulary, values) for title, values in panels.items()})


def draw_optimizer(before: torch.Tensor, after: torch.Tensor) -> Canvas:
    panels = {"Gradient": before.tolist(), "Muon's update": after.tolist()}
    return _draw_bars({title: (["σ₁", "σ₂", "σ₃"], values) for title, values in panels.items()})


def draw_sampling(vocabulary: list[str], distributions: dict[str, np.ndarray]) -> Canvas:
    title, values = "Probability of the next token", distributions.values()
    return _draw_matrix(title, list(distributions), vocabulary, values, lambda p: f"{p:.2f}" if p else "")


def draw_loss_mask(tokens: list[str], is_target: list[bool]) -> Canvas:
    canvas, x, y = Canvas(560, 134), 16, 44
    canvas.add_text(16, 20, "Shaded tokens have a loss", "start", "title")
    for index, (token, has_loss) in enumerate(zip(tokens, is_target, strict=True)):
        if index and token == tokens[0]:  # each turn has a line
            x, y = 16, y + 42
        label = token.replace("\n", "\\n")
        canvas.add_cell(x, y, width := 16 + 9 * len(label), 32, label, 0.8 * has_loss)
        x += width + 4
    return canvas


def draw_packing(row: Any, mask: np.ndarray) -> Canvas:
    labels = [str(id) for id in row.input_ids[0]]
    title = "Shaded: the row's token attends to the column's"
    return _draw_matrix(title, labels, labels, 0.8 * mask, lambda _: "")


def draw_dpo(points: dict[str, tuple[float, float]], compute_pair_loss: Any) -> Canvas:
    def get_position(margin: float, loss: float) -> tuple[float, float]:
        return 200 + 75 * margin, 200 - 75 * loss

    canvas = Canvas(540, 256)
    canvas.add_line([get_position(-2, 2.3), get_position(-2, 0), get_position(4, 0)])
    for margin in range(-2, 5):
        canvas.add_text(*get_position(margin, -0.2), str(margin).replace("-", "−"))
    for loss in range(3):
        canvas.add_text(*get_position(-2.2, loss), str(loss))
    canvas.add_text(*get_position(1, -0.5), "margin", kind="title")
    canvas.add_text(*get_position(-1.7, 2.4), "loss", kind="title")
    curve = [(margin.item(), compute_pair_loss(margin)[0].item()) for margin in torch.linspace(-2, 4, 31)]
    canvas.add_line((get_position(*point) for point in curve), "blue", 3)
    for name, point in points.items():
        x, y = get_position(*point)
        canvas.add_dot(x, y)
        canvas.add_text(x + 10, y - 14, f"{name}: {point[1]:.3f}", "start")
    return canvas


def draw_grpo(replies: dict[str, list[str]], advantages: np.ndarray) -> Canvas:
    groups = zip(replies.items(), advantages, strict=True)
    return _draw_bars({f"Advantages for {prompt}": (group, values) for (prompt, group), values in groups})
