"""Speeds up Triton's interpreter, which takes milliseconds for each block of the vocabulary."""

import torch
from triton.runtime.interpreter import InterpretedFunction

VOCABULARY_KERNELS = {
    *("_gumbel_sample_kernel", "_temperature_kernel", "_min_p_kernel", "_penalties_kernel"),
    *("_apply_grammar_bitmask_kernel", "_topk_log_softmax_kernel", "_ranks_kernel"),
}
WIDE_BLOCK = 1 << 16


def install():
    interpret = InterpretedFunction.run

    def interpret_in_wide_blocks(kernel, *args, grid, **kwargs):
        if kernel.__name__ in VOCABULARY_KERNELS:
            if isinstance(grid, tuple) and len(grid) == 2:
                grid = (grid[0], -(-grid[1] * kwargs["BLOCK_SIZE"] // WIDE_BLOCK))
            kwargs["BLOCK_SIZE"] = WIDE_BLOCK
        if kernel.__name__ == "_gumbel_sample_kernel":
            args[2].fill_(-torch.inf)  # This has room for the maximum of each narrow block.
        return interpret(kernel, *args, grid=grid, **kwargs)

    InterpretedFunction.run = interpret_in_wide_blocks
