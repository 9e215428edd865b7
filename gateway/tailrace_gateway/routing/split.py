"""Decides whether a prefill engine reads a prompt, in place of the decode engine that routing has chosen."""

from tailrace_gateway.routing.router import Demand, Route, Router
from tailrace_gateway.types import GenerationRequest
from tailrace_runtime.membership.roster import Roster


def split_route(
    route: Route, generation: GenerationRequest, demand: Demand, router: Router, roster: Roster, least: int
) -> Route:
    """Return a route through a prefill engine, if the chosen engine would read `least` tokens or more."""
    decoder, model = route.engine, generation.model
    is_worthwhile = demand.prompt_tokens - route.cached_tokens >= least
    if decoder.engine_role != "decode" or not is_worthwhile or not _can_split(generation):
        return route
    version = decoder.version_of(model.name)
    engines = roster.prefill_engines(model.name, model.hash, generation.required_features, version)
    if not (engines := router.with_room(engines, demand)):
        return route
    return router.choose(engines, demand)._replace(decode_engine=decoder.id)


def _can_split(generation: GenerationRequest) -> bool:
    # A prompt's cache can be fetched only once, and only for seconds, while queued work may wait for hours.
    if generation.choices > 1 or generation.queued or generation.mirror_of:
        return False
    # For these, reading the prompt has results that its cache does not hold.
    return not (generation.images or generation.stops_after) and generation.prompt_logprobs is None
