"""Text to token ids and back."""

from minigpt.tokenizer.bulk import encode_blocks
from minigpt.tokenizer.bytelevel import END_OF_TEXT, PATTERNS
from minigpt.tokenizer.chat_template import Messages
from minigpt.tokenizer.pretrained import load_gpt2, load_gpt2_files, load_pretrained
from minigpt.tokenizer.tokenizer import Tokenizer, TokenizerSettings
from minigpt.tokenizer.training import train_bpe, train_char, train_hf

__all__ = [
    "END_OF_TEXT",
    "PATTERNS",
    "Messages",
    "Tokenizer",
    "TokenizerSettings",
    "encode_blocks",
    "load_gpt2",
    "load_gpt2_files",
    "load_pretrained",
    "train_bpe",
    "train_char",
    "train_hf",
]
