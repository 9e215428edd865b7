"""Loads and validates the image files that a request refers to."""

import asyncio
import base64
import hashlib
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache
from PIL import Image as Pillow

from tailrace_gateway.offload import in_thread
from tailrace_gateway.types import Caller
from tailrace_runtime.images.fetching import NotFetched, fetch
from tailrace_runtime.images.files import open_image
from tailrace_runtime.service.settings import StreamSettings

# All of a request's images must arrive within this time.
FETCH_SECONDS = 10
_DECODED_BYTES_PER_PIXEL = 4
# This caches whether a file decodes, by tenant and digest, since agents resend images with every turn.
_DECODES: LRUCache[tuple[str | None, bytes], bool] = LRUCache(16_384)


class BadImage(Exception):
    """An unusable image. The message completes a sentence about the image, as in "is broken"."""


class LoadedImage(NamedTuple):
    base64: str
    pixels: int
    digest: bytes


class ImageLoader:
    """Loads one request's images. Each URL is fetched once, however often the conversation is rendered."""

    def __init__(self, settings: StreamSettings, caller: Caller, tenant: str | None) -> None:
        self._settings, self._caller, self._tenant = settings, caller, tenant
        # Each URL maps to its image, or to the reason why it is unusable.
        self._files: dict[str, LoadedImage | str] = {}
        self._fetch_until = time.monotonic() + FETCH_SECONDS
        self._most_decoded_pixels = 0

    async def load(self, url: str) -> LoadedImage:
        """Load an image, and raise `BadImage` if its size or header is invalid."""
        if not url:
            raise BadImage("has no URL; send it as a data: URL")
        if url not in self._files:
            try:
                content = None if url[:5].lower() == "data:" else await self._fetch(url)
                self._files[url] = await in_thread(partial(self._checked, url, content))
            except (BadImage, NotFetched) as problem:
                self._files[url] = str(problem)
        if isinstance(file := self._files[url], str):
            raise BadImage(file)
        return file

    async def check_pixels(self, file: LoadedImage) -> None:
        """Decode the image as an engine will, and raise `BadImage` if that fails."""
        key = self._tenant, file.digest
        if (decodes := _DECODES.get(key)) is None:
            # Files are decoded one at a time, so only the largest counts against the key.
            if (more := file.pixels - self._most_decoded_pixels) > 0:
                self._caller.hold_memory(_DECODED_BYTES_PER_PIXEL * more)
                self._most_decoded_pixels = file.pixels
            decodes = _DECODES[key] = await in_thread(partial(_decodes, file))
        if not decodes:
            raise BadImage("is broken")

    async def _fetch(self, url: str) -> bytes:
        size = 0

        def count(more: int) -> None:
            nonlocal size
            size += more
            self._check_size(size)
            self._caller.hold_memory(3 * more)

        try:
            async with asyncio.timeout(self._fetch_until - time.monotonic()):
                return await fetch(url, self._settings.allowed_media_domains, count)
        except TimeoutError:
            raise BadImage(f"could not be fetched within {FETCH_SECONDS} s") from None

    def _checked(self, url: str, content: bytes | None) -> LoadedImage:
        if content is None:
            content = _from_data_url(url)
        self._check_size(len(content))
        most = self._settings.max_image_pixels
        try:
            with open_image(content) as picture:
                pixels = picture.width * picture.height
        except Pillow.DecompressionBombError:
            pixels = most + 1
        except Exception:
            raise BadImage("is broken, or is not a PNG, JPEG, WebP or GIF file") from None
        if pixels > most:
            raise BadImage(f"has more than {most} pixels")
        return LoadedImage(base64.b64encode(content).decode(), pixels, hashlib.sha256(content).digest())

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_image_bytes:
            raise BadImage(f"has more than {self._settings.max_image_bytes} bytes")


def _from_data_url(url: str) -> bytes:
    """Decode standard or URL-safe base 64, with or without padding. Ignore the URL's media type."""
    prefix, _, data = url.partition(",")
    if prefix.lower().endswith(";base64"):
        with suppress(ValueError):
            return base64.b64decode(data + "==", altchars="-_")
    raise BadImage("is not in base 64")


def _decodes(file: LoadedImage) -> bool:
    try:
        with open_image(base64.b64decode(file.base64)) as picture:
            picture.load()
    except Exception:
        return False
    return True
