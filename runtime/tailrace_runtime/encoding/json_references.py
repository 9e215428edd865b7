"""Follows a JSON Schema's `$ref`. Nothing is ever fetched."""

from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable


def resolve(schema: Any, reference: object) -> dict[str, Any] | bool | None:
    """Return the subschema that a pointer such as `#/$defs/a%20b` names, or None if there is none."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    try:
        # The schema is an opaque resource, so its `$id`s do not change what a pointer means.
        target = Registry().resolver_with_root(Resource.opaque(schema)).lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):
        return None
    return target if isinstance(target, dict | bool) else None
