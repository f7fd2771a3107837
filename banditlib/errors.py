"""The one exception that users are meant to see."""


class BanditError(Exception):
    """A problem with the input, the settings or the stored tables. The message is one line and names the cause."""
