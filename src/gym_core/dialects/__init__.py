"""The APIs that a model server speaks. Each turns a request into our one form, and a response back into its own."""

from gym_core.dialects.base import Dialect
from gym_core.dialects.chat_completions import ChatCompletions
from gym_core.dialects.messages import Messages
from gym_core.dialects.responses import Responses

DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": ChatCompletions(),
    "/v1/responses": Responses(),
    "/v1/messages": Messages(),
}
