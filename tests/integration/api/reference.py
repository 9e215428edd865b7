"""Reads the OpenAPI document."""


def operations(document):
    return {(method, path): one for path, item in document["paths"].items() for method, one in item.items()}


def examples(document, is_wanted):
    """The example of each route with a JSON body, by path, in the groups whose names are wanted."""
    return {
        path: body["example"]
        for (_, path), one in operations(document).items()
        if is_wanted(one["tags"][0])
        and (body := one.get("requestBody", {}).get("content", {}).get("application/json"))
    }
