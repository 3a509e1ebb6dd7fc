"""Per-token predictions and attention maps from one forward pass over a text."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minigpt.model import GPT
from minigpt.model.gpt import Attention
from minigpt.model.store import StoredModel
from minigpt.report.formatting import format_percent
from minigpt.report.spans import TokenSpan, escape_whitespace, format_token_label

_TOP_K = 5
_MAX_MAP_SPANS = 32  # more could not be labelled on a phone
_MAX_MAP_BYTES = 600_000  # for the maps of all heads together


@torch.no_grad()
def forward_with_attention(model: GPT, ids: Sequence[int], length: int) -> tuple[Tensor, Tensor | None]:
    """Logits (T, V), and attention weights of the first `length` tokens (layers, H, length, length).

    A user's model has no weights unless every block calls the built-in attention once, with no mask.
    """
    maps = []

    # Fused attention does not materialize its weights, so they are recomputed from the layer's inputs.
    def record_attention(attention: Attention, inputs: tuple[Any, ...]) -> None:
        if len(inputs) < 4 or inputs[3] is not None:
            return
        q, k, _ = (part[0, :, :length] for part in attention.project(*inputs[:2]))
        scores = q @ k.repeat_interleave(len(q) // len(k), dim=0).mT / math.sqrt(q.size(-1))
        causal_mask = torch.ones(length, length, dtype=torch.bool).triu(1)
        maps.append(scores.masked_fill(causal_mask, -math.inf).softmax(-1))

    hooks = [
        each.register_forward_pre_hook(record_attention)
        for each in model.modules()
        if type(each) is Attention and "forward" not in vars(each)
    ]
    try:
        logits = model(torch.tensor([ids]))[0][0]
    finally:
        for hook in hooks:
            hook.remove()
    has_all_maps = len(maps) == len(model.blocks) and len({each.shape for each in maps}) == 1
    return logits, torch.stack(maps) if has_all_maps else None


def inspect_predictions(stored: StoredModel, spans: Sequence[TokenSpan]) -> dict[str, Any]:
    """The page's data from one forward pass over `spans`, which must fit the context."""
    config, get_token_bytes = stored.model.config, stored.tokenizer.get_token_bytes
    ids = [id for span in spans for id in span.ids]
    map_spans = spans[
        : min(_MAX_MAP_SPANS, math.isqrt(2 * _MAX_MAP_BYTES // (config.n_layer * config.n_head)))
    ]
    logits, attention = forward_with_attention(stored.model, ids, sum(len(span.ids) for span in map_spans))
    log_probs = logits.log_softmax(-1)
    token_bytes = [get_token_bytes(id) for id in ids]

    def describe_position(position: int) -> dict[str, Any]:
        """The loss and top candidates at `position`. The position after the last token has no loss."""
        before, after, row = (
            b"".join(token_bytes[:position]),
            b"".join(token_bytes[position:]),
            log_probs[position - 1],
        )

        def describe_candidate(id: int) -> dict[str, Any]:
            text, note = format_token_label(get_token_bytes(id), before, after)
            p, rank = math.exp(row[id]), int((row > row[id]).sum()) + 1
            is_target = ids[position : position + 1] == [id]
            return {
                "text": text,
                "note": note,
                "p": round(p, 4),
                "chance": format_percent(p),
                "rank": rank,
                "real": is_target,
            }

        candidate_ids = row.topk(min(_TOP_K, len(row))).indices.tolist()
        candidate_ids += [id for id in ids[position : position + 1] if id not in candidate_ids]
        loss = round(-float(row[ids[position]]), 4) if position < len(ids) else None
        return {"loss": loss, "guesses": [describe_candidate(id) for id in candidate_ids]}

    entries, losses, start = [], [], 0
    for span in spans:
        tokens = [describe_position(position) for position in range(max(start, 1), start + len(span.ids))]
        span_losses = [token["loss"] for token in tokens]
        mean = sum(span_losses) / len(span_losses) if span_losses else None
        entries.append(
            {"text": escape_whitespace(span.text), "size": len(span.ids), "loss": mean, "tokens": tokens}
        )
        losses += span_losses
        start += len(span.ids)
    text_bytes = (
        0 if stored.tokenizer.is_lossy else sum(map(len, token_bytes[1:]))
    )  # `spans` are decoded text
    return {
        "pieces": entries,
        "next": describe_position(len(ids)),
        "loss": sum(losses) / len(losses) if losses else None,
        "bits_per_byte": sum(losses) / math.log(2) / text_bytes if text_bytes else None,
        "attention": None if attention is None else _pack_attention_maps(attention, map_spans),
    }


def _pack_attention_maps(attention: Tensor, spans: Sequence[TokenSpan]) -> dict[str, Any]:
    """Attention between spans: each map's lower triangle in row-major order, quantized to 8 bits."""
    sizes = torch.tensor([len(span.ids) for span in spans])
    membership = torch.eye(len(spans)).repeat_interleave(sizes, dim=0)  # (tokens, spans)
    # As a query, a span is its last token. As a key, it is the sum of its tokens.
    maps = attention[:, :, sizes.cumsum(0) - 1] @ membership
    rows, columns = torch.tril_indices(len(spans), len(spans))
    # Square-root companding gives the most resolution near zero, where most weights are.
    packed = (maps[:, :, rows, columns].sqrt() * 255).round().to(torch.uint8)
    return {
        "layers": maps.size(0),
        "heads": maps.size(1),
        "labels": [escape_whitespace(span.text) for span in spans],
        "weights": base64.b64encode(packed.numpy().tobytes()).decode(),
    }
