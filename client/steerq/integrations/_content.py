"""A message as the text and files that a model is shown."""

import base64
from collections.abc import Callable
from dataclasses import dataclass

from steerq._runtime.run import AsyncRun
from steerq._views.message import Message

Render = Callable[[Message], str]

# A provider refuses a whole request over one file of a type that it does not read. Once that file
# was in the history, it would refuse every later turn too.
_READABLE = {"image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"}
_TEXT = ("text/", "application/json", "application/xml", "application/yaml")
# A provider would open any other scheme, such as s3, with the app's credentials.
_PUBLIC = ("https://", "http://")


@dataclass(frozen=True)
class Media:
    """An image or a PDF: its bytes, or else a URL."""

    name: str
    mime_type: str
    data: bytes = b""
    url: str | None = None

    @property
    def is_image(self) -> bool:
        return self.mime_type.startswith("image/")

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()


@dataclass(frozen=True)
class Content:
    text: str
    """Never blank: it names each attachment, and holds those that are text."""
    media: list[Media]


def plain_text(message: Message) -> str:
    return message.content


async def read_content(run: AsyncRun, message: Message, render: Render) -> Content:
    paragraphs, media = [render(message)], []
    for file in message.attachments:
        mime_type = file.mime_type.partition(";")[0].strip().lower()
        label = f"Attachment: {file.name}"
        if file.upload_id and mime_type in _READABLE:
            media.append(Media(file.name, mime_type, await run.download(file)))
        elif file.upload_id and mime_type.startswith(_TEXT):
            label += "\n" + (await run.download(file)).decode(errors="replace")
        elif file.uri and file.uri.startswith(_PUBLIC) and mime_type in _READABLE:
            media.append(Media(file.name, mime_type, url=file.uri))
        else:
            label += f" ({file.uri or mime_type}, not shown)"
        paragraphs.append(label)
    return Content("\n\n".join(filter(None, paragraphs)), media)
