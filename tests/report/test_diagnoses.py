import pytest

from coppice.config import GrpoConfig
from coppice.objectives.advantages import group_advantages
from coppice.report import Diagnoses, rollout_metrics
from tests.groups import episode, group

HEALTHY = [group([1.0, 0.0]), group([0.0, 0.0])]
FLAT = [group([0.0, 0.0])]
CUT_OFF = [group([episode(0.0, stop="length"), episode(0.0, stop="length"), 1.0])]


def diagnose(steps):
    """Each message with the step that gave it."""
    diagnoses, found = Diagnoses(), []
    for step, groups in enumerate(steps, start=1):
        rewards = [[item.feedback.reward for item in each.episodes] for each in groups]
        metrics = rollout_metrics(groups, rewards, [group_advantages(each, GrpoConfig()) for each in groups])
        found += [(step, message) for message in diagnoses.observe(groups, metrics)]
    return found


@pytest.mark.parametrize(
    ("groups", "cause"),
    [([group([0.0, 0.0]), group([1.0, 1.0])], "only between prompts"), (FLAT, "last step was 0.")],
)
def test_five_steps_without_signal_are_explained_once(groups, cause):
    [(step, message)] = diagnose([groups] * 12)
    assert step == 5
    assert "No group has had signal" in message
    assert cause in message


def test_failing_graders_are_counted_and_the_first_is_shown():
    [(step, message)] = diagnose([HEALTHY, *[[*HEALTHY, group([None, None], row=7)]] * 2])
    assert step == 2
    assert "2 of 6 replies" in message
    assert "sums row 7: no verdict in 5 s" in message


def test_replies_that_stay_cut_off_point_to_the_limit():
    [(step, message)] = diagnose([CUT_OFF] * 6)
    assert step == 3
    assert "67%" in message
    assert "max_new_tokens" in message


def test_a_bad_step_now_and_then_is_no_diagnosis():
    assert diagnose([*[FLAT] * 4, CUT_OFF, CUT_OFF, HEALTHY] * 3) == []
