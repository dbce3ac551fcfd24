"""Chat templates: what one expects of its messages, and how its model writes reasoning and tool calls."""
