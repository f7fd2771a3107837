"""A policy that the user already has. It learns nothing: columns of the log, or a model, say what it would choose."""

import pkgutil
from typing import Any, ClassVar, Self

from pydantic import Field, field_serializer, model_validator

from banditlib.core.errors import BanditError
from banditlib.core.markers import FIXED
from banditlib.policies.base import Policy

UNNAMED_MODEL = "a Python object"


class FixedPolicy(Policy):
    """docs/reference/fixed-policies.md explains the four ways to give one."""

    name: ClassVar[str] = FIXED
    can_forget: ClassVar[bool] = True  # It has nothing to forget.

    choice: str | None = Field(None, min_length=1)
    """The column with the item that the policy would show."""
    probability: str | None = Field(None, min_length=1)
    """The column with its probability of showing the *logged* item."""
    scores: str | None = Field(None, min_length=1)
    """The column with a score for each *candidate*, an item that could have been shown. The highest is chosen."""
    model: Any = None
    """A function or a fitted estimator that [scores the candidates](#a-model), or its name as `"module:name"`."""

    @model_validator(mode="after")
    def _give_one_way(self) -> Self:
        if sum(way is not None for way in (self.choice, self.probability, self.scores, self.model)) != 1:
            raise ValueError("a fixed policy needs exactly one of choice, probability, scores and model")
        is_named = isinstance(self.model, str) and ":" in self.model
        if self.model is not None and not is_named and not _can_score(self.model):
            raise ValueError('model must be a function, a fitted estimator, or the name of either as "module:name"')
        return self

    @field_serializer("model")
    def _only_its_name(self, model: Any) -> str | None:
        """A run stores no code."""
        return model if model is None or isinstance(model, str) else UNNAMED_MODEL

    @property
    def column(self) -> str | None:
        return self.choice or self.probability or self.scores

    def loaded_model(self) -> Any:
        if not isinstance(self.model, str):
            return self.model
        try:
            found = pkgutil.resolve_name(self.model)
        except (ImportError, AttributeError, ValueError) as error:
            raise BanditError(f"cannot load the model '{self.model}': {error}; is its folder on PYTHONPATH?") from None
        if not _can_score(found):
            raise BanditError(f"the model '{self.model}' is neither a function nor a fitted estimator")
        return found

    def model_columns(self) -> list[str] | None:
        """Those that its model was fitted on, if it is an estimator that names them."""
        names = getattr(self.loaded_model(), "feature_names_in_", None)
        return None if names is None else [str(name) for name in names]


def _can_score(model: Any) -> bool:
    return callable(model) or hasattr(model, "predict")
