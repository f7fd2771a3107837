"""Refusing a policy that cannot hold a log's features, before any work is spent on the log."""

from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.engine.records import Records


def check_widths(config: Config, encoding: Encoding) -> None:
    shape = config.shape(encoding.item_features, encoding.user_features)
    check_reward_model(config, encoding)
    for variant in config.variants():
        Records.of(variant.policy, shape, variant.models_context)


def check_reward_model(config: Config, encoding: Encoding) -> None:
    if config.reward_model == "context" and encoding.user_features == 1:
        raise BanditError(
            'reward_model = "context" reads the user features, and the log has none; see table.user_features'
        )
