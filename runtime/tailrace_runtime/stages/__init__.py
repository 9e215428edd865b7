"""The interface for stages: steps that change, hold or stop an answer between the parsers and the client."""

from tailrace_runtime.stages.interface import Ask, Hit, Output, Piece, Stage, Stop, Verdict

__all__ = ["Ask", "Hit", "Output", "Piece", "Stage", "Stop", "Verdict"]
