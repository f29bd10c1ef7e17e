from hypothesis import given
from hypothesis import strategies as st

from rl_llm.engines.routing import Router

tokens = st.lists(st.integers(0, 3), min_size=4, max_size=4)


@given(st.lists(tokens, min_size=1, max_size=9, unique_by=tuple), st.integers(1, 4), st.randoms())
def test_all_turns_of_a_group_meet_on_one_copy_and_groups_are_shared_evenly(prompts, copies, random):
    route = Router(copies)
    first = route([each for each in prompts for _ in range(3)])
    home = {index // 3: copy for copy, share in enumerate(first) for index in share}
    assert first == [[n for n in range(3 * len(prompts)) if home[n // 3] == copy] for copy in range(copies)]
    assert max(map(len, first)) - min(map(len, first)) <= 3
    groups = random.choices(range(len(prompts)), k=12)
    later = route([prompts[group] + random.choices(range(4), k=3) for group in groups])
    assert all(home[groups[index]] == copy for copy, share in enumerate(later) for index in share)


def test_prompts_that_come_one_by_one_are_shared_too():
    route = Router(3)
    assert [route([[token]]).index([0]) for token in range(6)] == [0, 1, 2, 0, 1, 2]
