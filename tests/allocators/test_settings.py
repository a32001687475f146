import pytest
from hypothesis import given
from hypothesis import strategies as st

import planner
from planner.allocators.settings import Settings, idle_settings

REFUSED = {
    "max_split_size_mb:19": "at least 20",
    "max_split_size_mb:lots": "whole number",
    "max_non_split_rounding_mb:19": "at least 20",
    "large_segment_size_mb:10": "at least 11",
    "max_split_size_mb:30,large_segment_size_mb:40": "at least 40",
    "roundup_power2_divisions:0": "power of two",
    "roundup_power2_divisions:3": "power of two",
    "roundup_power2_divisions:[3:2]": "power of two",
    "roundup_power2_divisions:[4:2": "closing",
    "expandable_segments:true": "True or False",
    "expandable_segments": "VALUE",
    "garbage_collection_threshold:1": "between 0 and 1",
    "garbage_collection_threshold:nan": "between 0 and 1",
}
ACCEPTED = [
    "max_split_size_mb:20",
    "max_split_size_mb:128.5",
    "large_segment_size_mb:12,max_split_size_mb:14",
    " expandable_segments : True,",
    "roundup_power2_divisions:[4:0,>:2],garbage_collection_threshold:0.5",
    "roundup_power2_divisions:[131072:4]",
    "backend:native",
]


@pytest.mark.parametrize("text", REFUSED)
def test_a_bad_setting_is_refused(text):
    with pytest.raises(planner.InputError, match=REFUSED[text]):
        Settings.parse(text)


def test_pytorchs_own_parser_agrees():
    torch = pytest.importorskip("torch")
    apply = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    if apply is None or torch.cuda.is_available():
        pytest.skip("it needs a CPU build that parses the settings, where they change nothing")
    for text in [*ACCEPTED, *(str(Settings.parse(text)) for text in ACCEPTED)]:
        apply(text)
        apply("large_segment_size_mb:20")
    for text in REFUSED:
        with pytest.raises((ValueError, RuntimeError)):
            apply(text)
        apply("large_segment_size_mb:20")


def test_a_misspelt_setting_gets_a_suggestion_and_another_backend_is_declined():
    with pytest.raises(planner.InputError, match="did you mean 'expandable_segments'"):
        Settings.parse("expandable_segment:True")
    with pytest.raises(planner.InputError, match="not modelled"):
        Settings.parse("backend:cudaMallocAsync")


def test_it_may_be_written_with_equals_signs_or_pasted_whole():
    pasted = Settings.parse('PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:64"')
    assert pasted == Settings.parse("max_split_size_mb=64") == Settings(max_split_size_mb=64)


def test_in_a_list_of_divisions_skipped_ranges_get_none():
    divisions = Settings.parse("roundup_power2_divisions:[4:2,16:8,>:4]").roundup_power2_divisions
    assert divisions == (2, 2, 2, 1, 8, *[4] * 11)


def test_the_rounding_of_oversize_blocks_follows_the_segment_size():
    assert Settings.parse("large_segment_size_mb:48").max_non_split_rounding_mb == 48


@given(
    st.builds(
        Settings,
        expandable_segments=st.booleans(),
        max_split_size_mb=st.sampled_from([None, 64]),
        max_non_split_rounding_mb=st.sampled_from([20, 99]),
        large_segment_size_mb=st.sampled_from([12, 20]),
        roundup_power2_divisions=st.tuples(*[st.sampled_from([1, 1, 4])] * 16),
        garbage_collection_threshold=st.sampled_from([0.0, 0.6]),
    )
)
def test_the_printed_string_means_the_same(settings):
    assert Settings.parse(str(settings)) == settings


@pytest.mark.parametrize(
    ("text", "has_capacity", "warning"),
    [
        ("garbage_collection_threshold:0.6", False, "without a memory fraction"),
        ("garbage_collection_threshold:0.6,expandable_segments:True", True, "on expandable"),
        ("max_non_split_rounding_mb:64", True, "without max_split_size_mb"),
        ("roundup_power2_divisions:1", True, "below 2"),
        ("per_process_memory_fraction:0.5", False, "without --capacity"),
        ("pinned_num_register_threads:4", True, "device memory"),
    ],
)
def test_a_setting_that_does_nothing_gets_a_warning(text, has_capacity, warning):
    [given_warning] = idle_settings(text, has_capacity)
    assert warning in given_warning
    assert not list(idle_settings("max_split_size_mb:64,roundup_power2_divisions:2", has_capacity))
