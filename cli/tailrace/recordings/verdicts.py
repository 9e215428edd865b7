"""Asks stages' questions from a command, one at a time."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from tailrace_runtime.stages import Verdict
from tailrace_runtime.stages.chain import Question


def ask_now(question: Question) -> Verdict:
    # Importing aiohttp takes longer than most runs, which have no question.
    from tailrace_runtime.guards.answering import Answerer

    async def ask() -> Verdict:
        answerer = Answerer()
        try:
            return await answerer.answer(question)
        finally:
            await answerer.close()

    # A live replay calls this while its own loop is running.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, ask()).result()
