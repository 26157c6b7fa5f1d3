from tfalloc_magic.monitor.html import history


def test_a_level_history_is_the_same_at_any_length():
    assert history([25], [0]) == history([25] * 90, [0] * 90) != history([26], [0])


def test_an_unknown_value_is_a_gap_and_not_a_zero():
    chart = history([None] * 5, [10, 10, None, 30, 40])
    assert 'class="tfm-area" d=""' in chart
    assert 'd="M0,90L25,90M75,70L100,60"' in chart
