from tailrace_runtime.database.tables import metadata
from tests.integration.api.helpers import says


def respond(client, text="Fine.", **fields):
    return client.responses.create(**{"model": "m", "input": text, **says(text), **fields}).id


def converse(client, text="Fine.", **fields):
    """Returns the id of a stream that is not stored."""
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model="m", messages=messages, **says(text), **fields).id


def holders(folder, *texts):
    """The files below a folder that have one of the texts in their path or their content."""
    found = []
    for path in folder.rglob("*"):
        try:
            content = bytes(path) + path.read_bytes()
        except OSError:  # A folder, or just removed.
            continue
        if any(text.encode() in content for text in texts):
            found.append(path)
    return found


def store_of(site):
    return site.folder / f"{site.prefix}-files"


def rows_with(site, *texts):
    """The tables that have one of the texts in some row. `usage` keeps every request's id, for the bill."""
    columns = {"usage": "message, model, x_request_id"}
    return [
        table
        for table in metadata.tables
        if any(
            text in str(row)
            for row in site.sql(f"SELECT {columns.get(table, '*')} FROM {table}")
            for text in texts
        )
    ]


def opened(site, **fields):
    """The ids of the streams in `tokens` that have these fields."""
    entries = (entry for frame in site.values("tokens") for entry in frame["entries"])
    return {one["id"] for one in entries if one["type"] == "opened" and fields.items() <= one.items()}
