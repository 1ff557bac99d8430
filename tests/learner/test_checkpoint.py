import pytest
import torch

from tests.fakes import Const, Stamped
from tests.helpers import KINDS, ROOT, collector, sampled, values
from tests.oracle import Ledger

OPTIONS = {"seed": 0, "init_random_frames": 1}


@pytest.mark.parametrize("kind", sampled(KINDS, quick=["in-process", "always-sync", "dist-async"]))
def test_a_resumed_run_delivers_the_rest_and_repeats_nothing(kind):
    ledger, state = Ledger(), None
    for nodes, batches in ((2, 5), (3, 3), (1, 99)):
        policy = Const(0.0)
        frames = 12 if "async" in kind or kind == "in-process" else 12 // nodes
        with collector(kind, [Stamped] * nodes, policy, frames=frames, batches=12, **OPTIONS) as running:
            if state:
                running.load_state_dict(state)
                assert running.policy_version == state["policy_version"] and policy.weight == 0
            for _, batch in zip(range(batches), running, strict=False):
                ledger.add(batch)
                if state or (batch["collector", "policy_version"] >= 0).all():
                    assert values(batch, "action") == values(batch, "collector", "policy_version")
                policy.weight.data.fill_(running.policy_version + 1)
                if kind != "always-sync":
                    running.update_policy_weights_()
            torch.save(running.state_dict(), "state.pt")
        state = torch.load("state.pt")
    assert len(ledger.stamps) == 144 and state["policy_version"] == 11


def test_format_version_1_loads():
    """The fixture was written by another process: `Const(3.0)` at version 3, after 4 batches of 12."""
    with collector("dist-sync", [Stamped] * 3, Const(), frames=4, batches=6, init_random_frames=24) as running:
        running.load_state_dict(torch.load(ROOT / "tests/fixtures/checkpoint-v1.pt"))
        batches = torch.stack(list(running))
    assert batches.numel() == 24 and set(values(batches, "action")) == set(
        values(batches, "collector", "policy_version")
    ) == {3}
    assert batches["collector", "traj_ids"].min() == 8


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: {"model": state}, "not a distcollect checkpoint"),
        (lambda state: state | {"format_version": 99}, "format version 99"),
        (lambda state: state | {"frames": -4}, "damaged: its 'frames'"),
        (lambda state: state | {"frames": 5}, "frame 5, .* frames_per_batch=4"),
        (lambda state: state | {"frames": 12}, "total_frames=8"),
        (lambda state: state | {"policy_weights": {"weight": torch.zeros(3)}}, r"'weight' has shape \[3\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(edit, message):
    with collector("in-process", Stamped, Const(2.0), frames=4, batches=2) as running:
        with pytest.raises(ValueError, match=message):
            running.load_state_dict(edit(running.state_dict()))
        assert [values(batch, "action") for batch in running] == [[2] * 4] * 2
