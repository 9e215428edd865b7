"""Serves the console's page. Its style and script are inlined, so that only `/` must work without a key."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from aiohttp import web

_SCRIPTS = (
    *("common.js", "choice.js", "stream.js", "inspection.js"),
    *("form.js", "sending.js", "cluster.js", "pages.js", "batches.js", "allowance.js"),
    *("chart.js", "usage.js", "waiting.js", "requests.js", "teams.js", "main.js"),
)


async def serve_page(_: web.Request) -> web.Response:
    page, policy = _document()
    headers = {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
    return web.Response(text=page, content_type="text/html", headers=headers)


@cache
def _document() -> tuple[str, str]:
    style, script = _read("style.css") + _read("pages.css"), "\n".join(map(_read, _SCRIPTS))
    page = (
        _read("index.html")
        .replace("<!-- pages.html -->", _read("pages.html"))
        .replace("<style></style>", f"<style>{style}</style>")
        .replace("<script></script>", f'<script type="module">{script}</script>')
    )
    policy = (
        f"default-src 'none'; script-src {_source(script)}; style-src {_source(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        # The browser then refuses to turn any string into markup.
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    return page, policy


def _read(name: str) -> str:
    return (files("tailrace_gateway.console") / "page" / name).read_text(encoding="utf-8")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
