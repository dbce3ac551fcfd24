from support.http_server import JsonServer


def completion(message, finish_reason="stop"):
    message = {"content": message} if isinstance(message, str) else message
    choice = {"message": {"role": "assistant", **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 5}}


class ChatServer(JsonServer):
    """A Chat Completions server. Set `reply` to a function of the request's body."""

    def __init__(self):
        super().__init__()
        self.reply = lambda body: completion("7")
        self.models = ["tiny"]
        self.key = self.model_root = None
        self.requests = []

    @property
    def url(self):
        return f"{self.root}/v1"

    def handle(self, path, body, headers):
        if self.key and headers.get("authorization") != f"Bearer {self.key}":
            return 401, {"error": {"message": f"Incorrect key: {headers.get('authorization')}"}}
        if path == "/v1/models" and self.models is not None:
            return 200, {"data": [{"id": name, "root": self.model_root} for name in self.models]}
        if path != "/v1/chat/completions":
            return 404, {"detail": "Not Found"}
        self.requests.append(body)
        return self.reply(body)
