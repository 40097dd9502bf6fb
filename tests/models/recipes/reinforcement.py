"""Recurrent policies. Those that act take one step a call, and so have no time axis."""

import sys
from types import SimpleNamespace

import torch

from tests.models.recipe import mask_of, recipe, skip_init

FIELD = "RL"


@recipe(FIELD, "sb3-contrib")
def recurrent_ppo():
    """`RecurrentActorCriticPolicy`, acting: named tuples, a distribution, and a branch on whether
    an episode starts."""
    skip_init("sb3_contrib")
    from gymnasium.spaces import Box
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    def arguments(time, batch):
        states = RNNStates(*((torch.randn(1, batch, 16), torch.randn(1, batch, 16)) for _ in "av"))
        starts = (torch.arange(batch) % 4 == 2).float()
        return torch.randn(batch, 6), states, starts, True

    spaces = Box(-1, 1, (6,)), Box(-1, 1, (4,))
    return RecurrentActorCriticPolicy(*spaces, lambda _: 0.0, lstm_hidden_size=16), arguments


@recipe(FIELD, "tianshou")
def tianshou_actor():
    """`RecurrentActorProb`: its state is a dict, with the batch first, and it clamps."""
    skip_init("tianshou", "tianshou.utils", "tianshou.data")
    from tianshou.data.batch import Batch

    sys.modules["tianshou.data"].Batch = Batch  # The skipped file would have done this.
    from tianshou.utils.net.continuous import RecurrentActorProb

    model = RecurrentActorProb(
        layer_num=2, state_shape=[6], action_shape=[4], hidden_layer_size=16, conditioned_sigma=True
    )
    return model, lambda time, batch: (
        torch.randn(batch, time, 6),
        {"hidden": torch.randn(batch, 2, 16), "cell": torch.randn(batch, 2, 16)},
    )


@recipe(FIELD, "rsl-rl-lib")
def rsl_rl_memory():
    """`RNN` on trajectories: takes a state, can also cache one, and unpads by a boolean index."""
    skip_init("rsl_rl", "rsl_rl.modules")
    from rsl_rl.modules.rnn import RNN

    return RNN(6, 16, type="gru"), lambda time, batch: (
        torch.randn(time, batch, 6),
        mask_of(torch.full((batch,), time)).T,
        torch.randn(1, batch, 16),
    )


@recipe(FIELD, "sample-factory")
def sample_factory_core():
    """`ModelCoreRNN`, acting: slices its states out of one tensor, and joins them again."""
    skip_init("sample_factory")
    from sample_factory.model.core import ModelCoreRNN

    config = SimpleNamespace(rnn_type="lstm", rnn_size=16, rnn_num_layers=2)
    return ModelCoreRNN(config, 6), lambda time, batch: (
        torch.randn(batch, 6),
        torch.randn(batch, 64),
    )
