"""Streams tokens through LiteLLM's content filter. `guards.py` runs this with another interpreter."""

import asyncio
import json
import re
import sys
import time
import tomllib
from pathlib import Path

from litellm.proxy._types import UserAPIKeyAuth
from litellm.proxy.guardrails.guardrail_hooks.litellm_content_filter.content_filter import (
    ContentFilterGuardrail,
)
from litellm.types.guardrails import ContentFilterPattern
from litellm.types.utils import ModelResponseStream

PREBUILT = ("credit_card", "email", "iban", "us_ssn", "ipv4", "ipv6")
PREBUILT += ("aws_access_key", "aws_secret_key", "github_token", "slack_token", "generic_api_key")


def patterns_of(gitleaks):
    patterns = [
        ContentFilterPattern(pattern_type="prebuilt", pattern_name=name, action="MASK") for name in PREBUILT
    ]
    for rule in tomllib.loads(Path(gitleaks).read_text())["rules"] if gitleaks else ():
        try:
            re.compile(rule["regex"])
        except re.error:
            continue
        patterns.append(
            ContentFilterPattern(pattern_type="regex", pattern=rule["regex"], name=rule["id"], action="MASK")
        )
    return patterns


async def main(tokens, gitleaks):
    patterns = patterns_of(gitleaks)
    guard = ContentFilterGuardrail(guardrail_name="benchmark", patterns=patterns)
    chunks = [ModelResponseStream(choices=[{"index": 0, "delta": {"content": token}}]) for token in tokens]

    async def stream():
        for chunk in chunks:
            yield chunk

    began = time.process_time()
    filtered = guard.async_post_call_streaming_iterator_hook(UserAPIKeyAuth(), stream(), {})
    sent = [chunk.choices[0].delta.content async for chunk in filtered]
    microseconds = (time.process_time() - began) / len(tokens) * 1e6
    # A replacement changes the text's length, so the count ends at the first.
    held, waiting = [], ""
    for token, text in zip(tokens, sent, strict=True):
        if not (waiting := waiting + token).startswith(text):
            break
        held.append(len(waiting := waiting[len(text) :]))
    print(json.dumps({"patterns": len(patterns), "microseconds": microseconds, "held": held}))


if __name__ == "__main__":
    asyncio.run(main(**json.load(sys.stdin)))
