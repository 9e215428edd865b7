"""Turns token ids into content, reasoning and tool calls, with no Kafka, HTTP or clock."""

from tailrace_pipeline.text.machine import TextMachine, TokenMachine
from tailrace_pipeline.text.result import fold, parse_text
from tailrace_pipeline.text.vocabulary import Vocabulary
from tailrace_runtime.stages import Piece

__all__ = ["Piece", "TextMachine", "TokenMachine", "Vocabulary", "fold", "parse_text"]
