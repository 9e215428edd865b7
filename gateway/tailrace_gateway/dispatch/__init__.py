"""The dispatcher: it turns waiting work into streams, through the gateway's own `api` and `streams`.

`dispatcher.py` takes its share of the queue's lanes. It holds a `lease` on each, which has three kinds of
source: `batch`, `submissions` and `responses`. A source keeps its waiting requests in a `backlog`, which
starts each when the `limiter` grants it a permit. The `runner` produces exactly one answer for each line.
"""
