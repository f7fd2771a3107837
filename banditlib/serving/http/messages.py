"""What a service is told as it starts, and the bodies of requests and answers, which are its OpenAPI documentation."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from banditlib.core.messages import ABTest
from banditlib.formats.table.rows import MAX_REWARD

_Reward = Annotated[FiniteFloat, Field(ge=-MAX_REWARD, le=MAX_REWARD)]
_EventId = Annotated[str, Field(min_length=1, max_length=256)]

MAX_SLOTS = 1_000


class _Request(BaseModel):
    # A misspelt key would otherwise be dropped in silence.
    model_config = ConfigDict(extra="forbid", strict=True)


class ChoiceRequest(_Request):
    user: Any = Field(None, description="Text or a whole number. Leave it out for an anonymous visitor.")
    # `rank` checks each one. Pydantic would name every faulty entry of a large pool.
    candidates: list[Any] | None = Field(
        None,
        description="Item ids, as text or whole numbers, or objects with an `id` and that candidate's own "
        "features. Leave it out to choose from the model's catalogue.",
    )
    exclude: list[Any] | None = Field(None, description="Item ids that must not be chosen.")
    features: Any = Field(None, description="The visitor's features: an object, or for Yahoo's format a list.")
    event_id: _EventId | None = Field(None, description="Your own, with which a retry gets the same answer.")


class RankRequest(ChoiceRequest):
    k: int = Field(1, description="How many items to return. Only the first is recorded, so a page needs /slate.")
    explain: bool = Field(False, description="Whether the answer has `parts`.")


class SlateRequest(ChoiceRequest):
    k: int = Field(ge=1, le=MAX_SLOTS, description="How many slots the page has.")
    pins: dict[str, int] | None = Field(None, description="By item id, the position that it must have, from 1.")


class SlateAnswer(BaseModel):
    event_id: str = Field(description="Send it back with each reward, and name the item.")
    items: list[str | int] = Field(description="For each slot.")
    scores: list[float | None]
    probabilities: list[float] = Field(description="Of each item standing in its slot.")
    model_version: int = Field(description="The last segment that the model had learnt.")
    arm: str | None = Field(None, description="The user's arm. Only in an A/B test.")


class RankAnswer(BaseModel):
    event_id: str = Field(description="Send it back with the reward.")
    items: list[str | int] = Field(description="The choice, and then the others by score.")
    scores: list[float | None]
    probability: float = Field(description="Of the first item coming first.")
    model_version: int = Field(description="The last segment that the model had learnt.")
    arm: str | None = Field(None, description="The user's arm. Only in an A/B test.")
    parts: list[dict[str, float]] | None = Field(
        None, description="For each item, its score as item + context + user + hidden + bonus. Only with `explain`."
    )


class RewardRequest(_Request):
    event_id: _EventId = Field(description="From the answer of /rank or /slate.")
    item_id: str | int | None = Field(None, description="The item that earned it. A page's reward needs this.")
    reward: _Reward | None = Field(None, description="Needed, unless the decision was `never_shown`.")
    never_shown: bool = Field(
        False, description="Nothing is then learnt from the decision, or from the named item's slot."
    )
    outcomes: dict[str, _Reward] = Field({}, description="Further numbers, by the names in `table.outcomes`.")
    timestamp: FiniteFloat | None = Field(
        None, description="In seconds since 1970; by default now. A retry with the same one is not a second reward."
    )


class Health(BaseModel):
    model_version: int
    model_age_seconds: float = Field(description="Since that version was committed.")
    is_refreshing: bool = Field(description="False while the run cannot be read. The last model is then served.")
    is_recording: bool = Field(description="False while records cannot be kept. The status is then 503.")
    is_learning: bool | None = Field(None, description="With --learn: false while the learner is being started again.")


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
    shared: str  # A temporary folder for all of its processes.
    workers: int = 1
    learns: bool = False
    ab_test: ABTest | None = None
