"""A named kind of vector, and the model that makes it where the user gives pictures or words."""

from typing import Literal, NamedTuple

Content = Literal["pictures", "text"]

DEFAULT_ENCODERS: dict[Content, str] = {
    "pictures": "facebook/dinov2-small",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
}


class Encoder(NamedTuple):
    content: Content
    name: str  # on the Hugging Face Hub, or a folder
    revision: str


class Modality(NamedTuple):
    width: int
    encoder: Encoder | None = None
