"""What the methods that train on rows of messages share."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from minigpt.config import Config
from minigpt.config.factories import Factories
from minigpt.data.conversations.dataset import open_conversations
from minigpt.data.conversations.packing import select_step_rows
from minigpt.evaluate.conversations import get_packed_row_tokens, require_packing_support
from minigpt.model import GPT
from minigpt.model.lora import LoRAAdapter, LoRALinear
from minigpt.model.store import compute_checksum, load_model
from minigpt.run_directory import Row, RunDirectory
from minigpt.sample import generate_preview_reply
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.planning.conversations import resolve_conversation_config
from minigpt.train.planning.init_from import load_source_weights
from minigpt.train.tasks.task import Task


class ConversationTask(Task):
    reference: GPT

    def __init__(
        self,
        settings: Config,
        directory: RunDirectory,
        fingerprint: str,
        context: DistributedContext,
        factories: Factories,
    ) -> None:
        self.dataset = dataset = open_conversations(directory.get_data_directory(settings), fingerprint)
        self.context, self.tokenizer = context, dataset.tokenizer
        self.data_directory, self.data_fingerprint = dataset.directory, fingerprint
        self.val_token_count = len(dataset.splits["val"].ids)
        config, self.budget = resolve_conversation_config(settings, context, dataset)
        self.config = replace(config, factories=factories)
        self.row_tokens = get_packed_row_tokens(context.device)

    def load_start_model(self) -> tuple[GPT, LoRAAdapter | None]:
        name, metadata = self.config.train.init_from, self.dataset.metadata
        source = load_model(name, model_factory=self.config.factories.model_factory)
        model = load_source_weights(name, source, self.config.model, metadata.base_tokenizer_fingerprint)
        require_packing_support(model)
        adapter = self.attach_adapter(model, metadata.new_token_ids)
        return model, adapter

    def create_reference(self, model: GPT) -> None:
        """Freeze the starting policy. Under LoRA it shares the model's weights, with the adapters off."""
        frozen_weights = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
        self.reference = (
            copy.deepcopy(model, frozen_weights).requires_grad_(False).eval().to(self.context.device)
        )
        for module in self.reference.modules():
            if isinstance(module, LoRALinear):
                module.is_enabled = False
        self.base_checksum = self.base_checksum or compute_checksum("", model.named_parameters())

    def select_rows(self, step: int) -> list[int]:
        """The training rows of a step, over all ranks."""
        row_count = self.dataset.count_rows("train")
        return select_step_rows(row_count, self.config.train.batch_size, self.config.seed, step)

    def get_own_share[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.context.rank :: self.context.world_size]

    def compute_means(self, totals: dict[str, float], count: float) -> dict[str, float]:
        """Each of this rank's `totals` over its `count`, after both are summed over the ranks."""
        *sums, count = self.context.all_reduce_sum([*totals.values(), count])
        return {name: total / count for name, total in zip(totals, sums, strict=True)}

    def generate_samples(self, model: GPT, step: int) -> Row:
        """The reply to one held-out prompt. Before training, the replies to several, for the report."""
        prompts = [turns[:-1] for turns in self.dataset.metadata.held_out_samples[: 1 if step else None]]
        replies = [generate_preview_reply(model, self.tokenizer, prompt) for prompt in prompts]
        if not replies:
            return {}
        row = {"sample": f"{prompts[0][-1]['content'][-300:]}\n\n{replies[0]}"}
        return row if step else row | {"replies": replies}
