"""The mark of objects that stay in their process. `workers/link.py` gives the other side a proxy."""


class ByReference:
    """An argument or result of this class is not copied to another process."""
