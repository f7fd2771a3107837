"""What a service is told as it starts, and the bodies of requests and answers, which are its OpenAPI documentation."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from banditlib.core.messages import ABTest
from banditlib.formats.table.rows import MAX_REWARD

_Reward = Annotated[FiniteFloat, Field(ge=-MAX_REWARD, le=MAX_REWARD)]


class _Request(BaseModel):
    # A misspelt key would otherwise be dropped in silence.
    model_config = ConfigDict(extra="forbid", strict=True)


class RankRequest(_Request):
    user: Any = Field(None, description="Text or a whole number. Leave it out for an anonymous visitor.")
    # `rank` checks each one. Pydantic would name every faulty entry of a large pool.
    candidates: list[Any] | None = Field(
        None,
        description="Item ids, as text or whole numbers, or objects with an `id` and that candidate's own "
        "features. Leave it out to rank all items that the model knows.",
    )
    exclude: list[Any] | None = Field(None, description="Item ids that must not be chosen.")
    k: int = Field(1, description="How many items to return.")
    features: Any = Field(None, description="The visitor's features: an object, or for Yahoo's format a list.")
    explain: bool = Field(False, description="Whether the answer has `parts`.")


class RankAnswer(BaseModel):
    event_id: str = Field(description="Send it back with the reward.")
    items: list[str | int] = Field(description="The choice, and then the others by score.")
    scores: list[float]
    probability: float = Field(description="Of the first item coming first.")
    model_version: int = Field(description="The last segment that the model had learnt.")
    arm: str | None = Field(None, description="The user's arm. Only in an A/B test.")
    parts: list[dict[str, float]] | None = Field(
        None, description="For each item, its score as item + context + user + hidden + bonus. Only with `explain`."
    )


class RewardRequest(_Request):
    event_id: str = Field(min_length=1, max_length=256, description="From the answer of /rank.")
    reward: _Reward
    outcomes: dict[str, _Reward] = Field({}, description="Further numbers, by the names in `table.outcomes`.")
    timestamp: FiniteFloat | None = Field(
        None, description="In seconds since 1970; by default now. A retry with the same one is not a second reward."
    )


class Health(BaseModel):
    model_version: int
    model_age_seconds: float = Field(description="Since that version was committed.")
    is_refreshing: bool = Field(description="False while the run cannot be read. The last model is then served.")


class ErrorBody(BaseModel):
    error: str


class ServiceSettings(BaseModel, frozen=True):
    run: str
    policy: str | None
    exploration: float
    segment: int | None
    refresh_seconds: float
    log: str | None  # A local folder.
    kafka: dict[str, str] | None  # The settings of a producer.
    topic_prefix: str
    token: str | None
    ab_test: ABTest | None = None
