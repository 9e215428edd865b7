"""Gets a conversation's images, and checks what their headers tell. An engine decodes them."""

import asyncio
import base64
import io
import time
from dataclasses import replace
from functools import partial

from PIL import Image as Pillow

from tailrace_gateway.api.common.content import ImageLink, Piece, unseen
from tailrace_gateway.api.common.errors import invalid
from tailrace_gateway.errors import ApiError
from tailrace_gateway.offload import in_thread
from tailrace_gateway.prompting import Conversation, Prompt, image_mark
from tailrace_gateway.types import Caller, ServedModel
from tailrace_runtime.fetching import NotFetched, fetch
from tailrace_runtime.settings import StreamSettings
from tailrace_schemas.job import IMAGE_FORMATS, Image

# For all of a request's images together.
FETCH_SECONDS = 10
LARGEST_IMAGES_IN_PIXELS = 4


class ChatPrompts:
    """Of one request. It gets each image once, however often the conversation is rendered."""

    def __init__(
        self, model: ServedModel, settings: StreamSettings, caller: Caller, tenant: str | None
    ) -> None:
        self._model, self._settings, self._caller, self._tenant = model, settings, caller, tenant
        # By URL: the file in base 64, and its pixels.
        self._files: dict[str, tuple[str, int]] = {}
        self._fetch_until = time.monotonic() + FETCH_SECONDS

    async def render(self, conversation: Conversation) -> Prompt:
        if any(isinstance(message["content"], list) for message in conversation.messages):
            conversation, links = await in_thread(partial(self._with_marks, conversation))
            conversation.images = await self._images(links)
        return await self._model.prompter.chat(conversation, self._tenant)

    def _with_marks(self, conversation: Conversation) -> tuple[Conversation, list[ImageLink]]:
        links: list[ImageLink] = []
        messages = [
            message | {"content": self._text(message["content"], message["role"], links)}
            if isinstance(message["content"], list)
            else message
            for message in conversation.messages
        ]
        return replace(conversation, messages=messages), links

    def _text(self, pieces: list[Piece], role: str, links: list[ImageLink]) -> str:
        if not self._model.sees_images:
            is_result = role == "tool"
            return "\n".join(
                one if isinstance(one, str) else unseen(one, is_result=is_result) for one in pieces
            )
        texts = []
        for place, piece in enumerate(pieces):
            if isinstance(piece, ImageLink):
                texts.append(image_mark(len(links)))
                links.append(piece)
            else:
                texts.append(f"\n{piece}" if place and isinstance(pieces[place - 1], str) else piece)
        return "".join(texts)

    async def _images(self, links: list[ImageLink]) -> list[Image]:
        settings, images = self._settings, []
        if len(links) > settings.max_images:
            raise _too_much(links[settings.max_images], f"{settings.max_images} images")
        most_pixels = LARGEST_IMAGES_IN_PIXELS * settings.max_image_pixels
        all_pixels = all_bytes = 0
        for link in links:
            if link.url not in self._files:
                self._files[link.url] = await self._file(link)
            data, pixels = self._files[link.url]
            if (all_pixels := all_pixels + pixels) > most_pixels:
                raise _too_much(link, f"{most_pixels} pixels of images")
            if (all_bytes := all_bytes + len(data)) > settings.max_body_bytes:
                raise _too_much(link, f"{settings.max_body_bytes} bytes of images in base 64")
            images.append(Image(data=data, param=link.param))
        return images

    async def _file(self, link: ImageLink) -> tuple[str, int]:
        if not link.url:
            raise _bad(link, "has no URL; send it as a data: URL")
        content = None if link.url[:5].lower() == "data:" else await self._fetch(link)
        return await in_thread(partial(self._checked, link, content))

    async def _fetch(self, link: ImageLink) -> bytes:
        size = 0

        def count(more: int) -> None:
            nonlocal size
            size += more
            self._check_size(link, size)
            self._caller.hold_memory(3 * more)

        try:
            async with asyncio.timeout(self._fetch_until - time.monotonic()):
                return await fetch(link.url, self._settings.allowed_media_domains, count)
        except TimeoutError:
            raise _bad(link, f"could not be fetched within {FETCH_SECONDS} s") from None
        except NotFetched as error:
            raise _bad(link, str(error)) from None

    def _checked(self, link: ImageLink, content: bytes | None) -> tuple[str, int]:
        if content is None:
            content = _from_data_url(link)
        self._check_size(link, len(content))
        most = self._settings.max_image_pixels
        try:
            with Pillow.open(io.BytesIO(content), formats=IMAGE_FORMATS) as picture:
                pixels = picture.width * picture.height
        except Pillow.DecompressionBombError:
            pixels = most + 1
        except Exception:  # Each of Pillow's readers has errors of its own.
            raise _bad(link, "is broken, or is not a PNG, JPEG, WebP or GIF file") from None
        if pixels > most:
            raise _bad(link, f"has more than {most} pixels")
        return base64.b64encode(content).decode(), pixels

    def _check_size(self, link: ImageLink, size: int) -> None:
        if size > self._settings.max_image_bytes:
            raise _bad(link, f"has more than {self._settings.max_image_bytes} bytes")


def _from_data_url(link: ImageLink) -> bytes:
    """The type that it names is not believed."""
    prefix, _, data = link.url.partition(",")
    try:
        if prefix.lower().endswith(";base64"):
            return base64.b64decode(data)
    except ValueError:
        pass
    raise _bad(link, "is not in base 64")


def _bad(link: ImageLink, problem: str) -> ApiError:
    return invalid(link.param, f"The image at `{link.param}` {problem}.", "invalid_image")


def _too_much(link: ImageLink, limit: str) -> ApiError:
    """In the words that make an agent shorten its history."""
    message = f"The prompt is too long: it may have {limit}, and `{link.param}` is beyond that."
    return invalid(link.param, message, "context_length_exceeded")
