import pytest

from prep import UsageError
from prep.dataset.packing import PackSettings


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mode": "bestfit"}, "choose from concat, best_fit"),
        ({"seq_len": 0}, "pack.seq_len is 0"),
        ({"seq_len": 12.5}, "whole number"),
        ({"seq_len": True}, "whole number"),
        ({"seq_len": 8, "stride": 9}, "pack.stride is 9.* from 1 to 8"),
        ({"stride": 0}, "pack.stride is 0"),
        ({"mode": "best_fit", "stride": 4}, 'pack.stride needs mode = "concat"'),
        ({"mode": "document", "stride": 4}, 'overflow = "window"'),
        ({"mode": "document", "overflow": "drop"}, "truncate, split, window"),
        ({"overflow": "split"}, 'pack.overflow needs mode = "document"'),
        ({"input_len": 8}, 'pack.input_len needs mode = "pairs"'),
        ({"mode": "pairs", "target_len": 0}, "pack.target_len is 0"),
        ({"mode": "pairs", "causal": "yes"}, "pack.causal is 'yes'"),
        ({"mode": "pairs", "causal": True, "seq_len": 1}, "from 2"),
        ({"ignore": 0}, "pack.ignore is 0.*negative"),
        ({"seqlen": 8}, 'Did you mean "seq_len"'),
    ],
)
def test_bad_settings_say_what_is_allowed(keys, message):
    with pytest.raises(UsageError, match=message):
        PackSettings().changed(**keys)


def test_keys_carry_over_only_while_they_keep_their_meaning():
    windows = PackSettings("document", 512, stride=128, overflow="window", ignore=-1)
    assert windows.changed() == windows.changed(mode="document", seq_len=512) == windows
    assert windows.changed(mode="concat") == PackSettings("concat", 512, ignore=-1)
    assert windows.changed(overflow="split").stride is None
    assert windows.changed(seq_len=64) == PackSettings("document", 64, None, "window", ignore=-1)
    assert windows.changed(seq_len=64, stride=8).stride == 8


def test_keys_that_a_later_release_recorded_are_passed_over():
    assert PackSettings.recorded({"seq_len": 8, "novelty": 1}) == PackSettings(seq_len=8)
