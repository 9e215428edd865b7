"""Bugs to plant in the product, one at a time, to show that the simulation would find their like."""

import importlib.abc
import importlib.machinery
import sys

# Each has a module, a piece of its source, and what replaces that.
BUGS = {
    # A recovered lane forgets the metrics records that wait for their gateways.
    "recovery": ("tailrace_pipeline.worker.recovery", "state.restore_ended(snapshot)", "pass"),
    # A batch that has failed is sent again behind newer records.
    "outbox": (
        "tailrace_runtime.kafka.outbox",
        "self._waiting.extendleft(reversed(batch))",
        "self._waiting.extend(batch)",
    ),
    # A resumable stream is cancelled when its gateway dies.
    "watchdog": (
        "tailrace_pipeline.worker.watchdog",
        "not opened.detached and self._is_dead",
        "self._is_dead",
    ),
    # A reader who joins a running stream misses its first event, so all later ones have wrong numbers.
    "resuming": (
        "tailrace_pipeline.core.stream",
        "enumerate(self.history.events()))",
        "enumerate([*self.history.events()][1:]))",
    ),
    # A lane is trimmed up to its checkpoint, although a stream that is still open may have to move.
    "trimming": ("tailrace_pipeline.trimming.plan", "if str(lane) in one.lanes", "if False"),
    # A snapshot leaves out the verdicts that a stream's stages have had.
    "verdicts": ("tailrace_pipeline.core.choice", "self.verdicts.append(verdict)", "pass"),
    # A process that takes over a tool loop repeats a call whose outcome is unknown, whatever the tool does.
    "tool loop": ("tailrace_gateway.api.runs.loop", "and may_repeat(tool)", ""),
    # A dispatcher starts a line again without collecting the stream that its predecessor had claimed.
    "dispatcher": (
        "tailrace_gateway.dispatch.runner",
        "stored = await self._stored_streams.collect(stream_id, request.caller)",
        "stored = None",
    ),
}


def plant(name):
    """Call it before the product is imported. No file is changed."""
    module, right, wrong = BUGS[name]

    class Loader(importlib.machinery.SourceFileLoader):
        def get_code(self, fullname):
            source = self.get_source(fullname)
            assert source.count(right) == 1, f"{module} has changed, so the bug must be planted anew"
            return compile(source.replace(right, wrong), self.path, "exec")

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, fullname, path, target=None):
            if fullname != module:
                return None
            spec = importlib.machinery.PathFinder.find_spec(fullname, path)
            spec.loader = Loader(fullname, spec.origin)
            return spec

    sys.meta_path.insert(0, Finder())
