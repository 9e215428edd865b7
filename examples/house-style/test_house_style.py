from house_style import HouseStyle

from tailrace_runtime.stages.testing import check_stage


def test_whole_words_are_respelled_however_the_text_is_cut():
    result = check_stage(lambda: HouseStyle({"color": "colour"}), "The color of Colorado is no color")
    assert (result.content, result.hits) == ("The colour of Colorado is no colour", 2)
