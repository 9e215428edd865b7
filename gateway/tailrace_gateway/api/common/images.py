"""Renders a conversation that may hold images.

An unusable image from a user is an error. One from a tool is replaced by a note, because an agent would
resend it with every later turn and could never continue.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tailrace_gateway.api.common.content import ImageLink, Piece, note_for_unseen_image
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.image_loader import BadImage, ImageLoader, LoadedImage
from tailrace_gateway.offload import in_thread
from tailrace_gateway.prompting import Conversation, Prompt, image_mark
from tailrace_gateway.types import Caller, ServedModel
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.records.job import Image

# A prompt's images may total this many times `max_image_pixels`.
LARGEST_IMAGES_IN_PIXELS = 4


class _Links(NamedTuple):
    """A conversation's image links, keyed by their position among all of its images."""

    of_users: dict[int, ImageLink]
    of_tools: dict[int, ImageLink]


class _OverLimit(Exception):
    """A prompt's images exceed a limit. The message names the limit, such as `64 images`."""


class _ImageLimits:
    """Counts one prompt's images against their limits, and raises `_OverLimit`."""

    def __init__(self, settings: StreamSettings) -> None:
        self._settings = settings
        self._images = self._pixels = self._bytes = 0

    def count_image(self) -> None:
        self._images += 1
        if self._images > self._settings.max_images:
            raise _OverLimit(f"{self._settings.max_images} images")

    def count_size(self, file: LoadedImage) -> None:
        self._pixels += file.pixels
        self._bytes += len(file.base64)
        if self._pixels > (most := LARGEST_IMAGES_IN_PIXELS * self._settings.max_image_pixels):
            raise _OverLimit(f"{most} pixels of images")
        if self._bytes > self._settings.max_body_bytes:
            raise _OverLimit(f"{self._settings.max_body_bytes} bytes of images in base 64")


class ChatPrompts:
    """Renders the prompts of one request, whose conversation may be rendered several times."""

    def __init__(
        self, model: ServedModel, settings: StreamSettings, caller: Caller, salt: str | None = None
    ) -> None:
        self._model, self._settings, self._tenant = model, settings, caller.cache_owner(salt)
        self._loader = ImageLoader(settings, caller, self._tenant)

    async def render(self, conversation: Conversation) -> Prompt:
        if any(isinstance(message["content"], list) for message in conversation.messages):
            links = await in_thread(partial(_links, conversation))
            shown = await self._load(links) if self._model.sees_images else _without_vision(links)
            conversation = await in_thread(partial(_with_marks, conversation, shown))
        return await self._model.prompter.chat(conversation, self._tenant)

    async def _load(self, links: _Links) -> Iterator[Image | str]:
        """Return an image or a note per link. Limits admit users' images first, then tools', newest first."""
        limits, rest = _ImageLimits(self._settings), ""
        shown: dict[int, Image | str] = {}
        for position, link in links.of_users.items():
            shown[position] = await self._users_image(link, limits)
        try:
            for position, link in reversed(links.of_tools.items()):
                shown[position] = await self._tools_image(link, limits)
        except _OverLimit as limit:
            rest = _note(f"a prompt may have only {limit}")
        return (shown.get(position, rest) for position in range(len(links.of_users) + len(links.of_tools)))

    async def _users_image(self, link: ImageLink, limits: _ImageLimits) -> Image:
        """Load a user's image without decoding it. The engine rejects the request if it is corrupt."""
        try:
            limits.count_image()
            limits.count_size(file := await self._loader.load(link.url))
        except BadImage as problem:
            raise invalid(link.param, f"The image at `{link.param}` {problem}.", "invalid_image") from None
        except _OverLimit as limit:
            # Agents recognize this wording and shorten their history.
            message = f"The prompt is too long: it may have {limit}, and `{link.param}` is beyond that."
            raise invalid(link.param, message, "context_length_exceeded") from None
        return Image(data=file.base64, param=link.param)

    async def _tools_image(self, link: ImageLink, limits: _ImageLimits) -> Image | str:
        """Load a tool's image. A bad one also counts against the limits, to bound a request's work."""
        try:
            limits.count_image()
            limits.count_size(file := await self._loader.load(link.url))
            await self._loader.check_pixels(file)
        except BadImage as problem:
            return _note(f"it {problem}")
        return Image(data=file.base64, param=link.param)


def _note(reason: str) -> str:
    return f"[An image was left out, because {reason}.]"


def _links(conversation: Conversation) -> _Links:
    links = _Links({}, {})
    for message in conversation.messages:
        found = links.of_tools if message["role"] == "tool" else links.of_users
        for piece in message["content"] if isinstance(message["content"], list) else ():
            if isinstance(piece, ImageLink):
                found[len(links.of_users) + len(links.of_tools)] = piece
    return links


def _without_vision(links: _Links) -> Iterator[str]:
    in_order = sorted((links.of_users | links.of_tools).items())
    return (note_for_unseen_image(link, is_result=position in links.of_tools) for position, link in in_order)


def _with_marks(conversation: Conversation, shown: Iterator[Image | str]) -> Conversation:
    """Flatten each message's content to one string. `shown` yields each link's image or note, in order."""
    images: list[Image] = []

    def text(pieces: list[Piece]) -> str:
        texts, follows_text = [], False
        for piece in pieces:
            item = next(shown) if isinstance(piece, ImageLink) else piece
            if isinstance(item, str):
                texts.append(f"\n{item}" if follows_text else item)
            else:
                texts.append(image_mark(len(images)))
                images.append(item)
            follows_text = isinstance(item, str)
        return "".join(texts)

    messages = [
        message | {"content": text(message["content"])} if isinstance(message["content"], list) else message
        for message in conversation.messages
    ]
    return replace(conversation, messages=messages, images=images)
