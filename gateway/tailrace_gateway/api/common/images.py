"""Renders a conversation that may hold images.

A user's image that cannot be used is an error. A tool's becomes a note, because an agent would send it again
with every later turn, and so could never go on.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tailrace_gateway.api.common.content import ImageLink, Piece, unseen
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.api.common.image_loader import BadImage, ImageLoader, LoadedImage
from tailrace_gateway.offload import in_thread
from tailrace_gateway.prompting import Conversation, Prompt, image_mark
from tailrace_gateway.types import Caller, ServedModel
from tailrace_runtime.service.settings import StreamSettings
from tailrace_schemas.records.job import Image

# A prompt's images may together have the pixels of this many largest ones.
LARGEST_IMAGES_IN_PIXELS = 4


class _Links(NamedTuple):
    """A conversation's images, by their place among all of them."""

    of_users: dict[int, ImageLink]
    of_tools: dict[int, ImageLink]


class _OverLimit(Exception):
    """Names the limit that a prompt's images have passed, such as `64 images`."""


class _Room:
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
    """Serves one request, whose conversation may be rendered several times."""

    def __init__(
        self, model: ServedModel, settings: StreamSettings, caller: Caller, tenant: str | None
    ) -> None:
        self._model, self._settings, self._tenant = model, settings, tenant
        self._loader = ImageLoader(settings, caller, tenant)

    async def render(self, conversation: Conversation) -> Prompt:
        if any(isinstance(message["content"], list) for message in conversation.messages):
            links = await in_thread(partial(_links, conversation))
            shown = await self._load(links) if self._model.sees_images else _without_vision(links)
            conversation = await in_thread(partial(_with_marks, conversation, shown))
        return await self._model.prompter.chat(conversation, self._tenant)

    async def _load(self, links: _Links) -> Iterator[Image | str]:
        """Gives an image or a note for each link. Users' images get room first, then the newest of tools."""
        room, rest = _Room(self._settings), ""
        shown: dict[int, Image | str] = {}
        for place, link in links.of_users.items():
            shown[place] = await self._users_image(link, room)
        try:
            for place, link in reversed(links.of_tools.items()):
                shown[place] = await self._tools_image(link, room)
        except _OverLimit as limit:
            rest = _note(f"a prompt may have only {limit}")
        return (shown.get(place, rest) for place in range(len(links.of_users) + len(links.of_tools)))

    async def _users_image(self, link: ImageLink, room: _Room) -> Image:
        """Leaves the pixels to the engine, which refuses the request if they are broken."""
        try:
            room.count_image()
            room.count_size(file := await self._loader.load(link.url))
        except BadImage as problem:
            raise invalid(link.param, f"The image at `{link.param}` {problem}.", "invalid_image") from None
        except _OverLimit as limit:
            # These words make an agent shorten its history.
            message = f"The prompt is too long: it may have {limit}, and `{link.param}` is beyond that."
            raise invalid(link.param, message, "context_length_exceeded") from None
        return Image(data=file.base64, param=link.param)

    async def _tools_image(self, link: ImageLink, room: _Room) -> Image | str:
        """A bad image takes room too, which bounds the work that one request can cause."""
        try:
            room.count_image()
            room.count_size(file := await self._loader.load(link.url))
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
    return (unseen(link, is_result=place in links.of_tools) for place, link in in_order)


def _with_marks(conversation: Conversation, shown: Iterator[Image | str]) -> Conversation:
    """Makes each message's content one text. `shown` has what stands for each link, in their order."""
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
