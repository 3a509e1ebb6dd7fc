"""Diagnosis of training on preferences, and of reinforcement learning."""

from collections.abc import Sequence
from statistics import fmean

from minigpt.run_directory import Row

_WINDOW_STEPS = 5


def diagnose_preferences(rows: Sequence[Row]) -> dict[str, str]:
    evaluations = [row for row in rows if row.get("val_loss") is not None]
    best, last = min(evaluations, key=lambda row: row["val_loss"]), evaluations[-1]
    if last["val_loss"] < 1.1 * best["val_loss"] + 0.01:
        return {}
    return {
        "overfitting": f"The validation loss has risen from {best['val_loss']:.3f} at step {best['step']} to "
        f"{last['val_loss']:.3f}. The best model is kept. More pairs or a lower train.lr would help."
    }


def diagnose_policy(rows: Sequence[Row], group_size: int) -> dict[str, str]:
    """Compares the latest steps, and the latest evaluation, with the starting model."""
    steps, evaluations = (
        [row for row in rows if "reward" in row],
        [row for row in rows if "val_reward" in row],
    )
    if not steps:
        return {}
    first, last, recent, findings = evaluations[0], evaluations[-1], steps[-_WINDOW_STEPS:], {}
    is_tied = group_size > 1 and all(row["tied_fraction"] == 1 for row in recent)
    if is_tied and last["val_reward"] <= first["val_reward"]:
        findings["constant_reward"] = (
            f"The reward never varies: in the last {len(recent)} steps, all completions of each prompt tied, "
            "so nothing can be learned. Use easier prompts, partial credit, or sft first."
        )
    if last["val_entropy"] < 0.05 * first["val_entropy"] and first["val_entropy"] > 0.5:
        findings["collapse"] = (
            f"The policy has collapsed: its entropy fell from {first['val_entropy']:.2f} to "
            f"{last['val_entropy']:.2f} nats a token. Lower train.lr, or raise finetune.beta."
        )
    if last["val_reply_length"] > 1.5 * first["val_reply_length"] + 2:
        findings["growing_length"] = (
            f"Replies have grown from {first['val_reply_length']:.0f} to {last['val_reply_length']:.0f} "
            "tokens. Check whether the reward favours length as such."
        )
    if last["val_reward"] > first["val_reward"] and last["val_kl"] > max(10, last["val_reply_length"]):
        findings["runaway_kl"] = (
            f"The reward has risen while the KL divergence grew to {last['val_kl']:.0f} nats a reply. The "
            "policy may be exploiting the reward: read its replies, or raise finetune.beta."
        )
    if (share := fmean(row["truncated_fraction"] for row in recent)) > 0.8:
        findings["truncated"] = f"{share:.0%} of the completions are cut off. Raise finetune.max_new_tokens."
    return findings
