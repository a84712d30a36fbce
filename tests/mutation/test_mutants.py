"""Run with `-s` to see the figures and the misses that docs/accuracy.md gives."""

from mutation.trial import try_all


def test_findings_follow_the_final_weights(recorder, tmp_path):
    outcomes = list(try_all(recorder, tmp_path))
    changed = [outcome for outcome in outcomes if outcome.changed]
    false_alarms = [str(outcome) for outcome in outcomes if outcome.is_false_alarm]
    misses = [str(outcome) for outcome in outcomes if outcome.is_miss]
    print(f"\nunchanged: {len(outcomes) - len(changed)}, false alarms: {len(false_alarms)}")
    print(f"changed: {len(changed)}, missed: {len(misses)}", *misses, sep="\n")
    assert false_alarms == []
    assert len(misses) <= 0.05 * len(changed)
