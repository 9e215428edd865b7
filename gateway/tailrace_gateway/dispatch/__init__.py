"""The dispatcher: it turns waiting work into streams, through the gateway's own `api` and `streams`.

`dispatcher.py` takes lanes of the `queue` topic. Each lane has a `journal`, and three kinds of source:
`batch`, `submissions` and `responses`. A source keeps its waiting requests in a `backlog`, which lets each
go when `room` says that an engine can use it. The `runner` gets a line its one answer.
"""
