"""The replies to held-out prompts, before fine-tuning and after it."""

__lazy_modules__ = ["minigpt.sample"]  # only a run with a model needs torch

from minigpt.report.run import Run
from minigpt.sample import generate_preview_reply


def compare_replies(run: Run) -> list[dict[str, str]]:
    """The earlier replies were logged at step 0, so the base model is not needed."""
    if not (run.conversations and run.stored and run.rows):
        return []
    samples, model, tokenizer = (
        run.conversations.metadata.held_out_samples,
        run.stored.model,
        run.stored.tokenizer,
    )
    return [
        {
            "prompt": turns[-2]["content"],
            "reference": turns[-1]["content"],
            "before": before,
            "after": generate_preview_reply(model, tokenizer, turns[:-1]),
        }
        for turns, before in zip(samples, run.rows[0].get("replies", []), strict=False)
    ]
