"""What a report must know of a policy. A run stores it, so that reporting loads no policy's code."""

from dataclasses import dataclass

FIXED = "fixed"  # The type of a policy that the user already has.


@dataclass(frozen=True)
class Traits:
    reward_limit: int | None  # How many rewards can change its choices: 0 if it does not learn, None for any number.
    item_features: bool  # Whether it reads them.
    user_features: bool
    users: bool  # Whether it keeps state for each user.
