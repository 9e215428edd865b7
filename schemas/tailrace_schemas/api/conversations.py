"""`/v1/conversations`."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tailrace_schemas.api.base import MAX_MESSAGES, Body, Items, Label, Reply, UserFields, at_most
from tailrace_schemas.api.response_items import InputItem

_Items: TypeAlias = Annotated[Items[InputItem], Field(max_length=MAX_MESSAGES)]
_Metadata: TypeAlias = Annotated[dict[str, Label], Field(max_length=64), at_most(64)]


class ConversationUpdate(UserFields):
    metadata: _Metadata | None = Field(
        default=None, description="Labels of the conversation. `user_id` is another name for `user`."
    )


class ConversationRequest(ConversationUpdate):
    items: _Items | None = Field(default=None, description="Its first items, as in a response's `input`.")


class NewItems(Body):
    items: _Items = Field(description="The items to add, as in a response's `input`.")


class Conversation(Reply):
    id: str
    object: Literal["conversation"]
    created_at: int
    metadata: dict[str, str]


class DeletedConversation(Reply):
    id: str
    object: Literal["conversation.deleted"]
    deleted: Literal[True]
