"""The checkpoint protocol on an event loop: a participant's side, and a controller's."""
