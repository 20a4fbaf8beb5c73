from itertools import combinations

import pytest

from gpucast import GpucastError
from gpucast.io.numbers import split_list


def test_lists_of_usual_sizes_are_split():
    powers, sides = [2**power for power in range(14)], [96, 128, 160, 192, 224, 256, 288, 320, 384, 448, 512]
    for sizes in (powers, sides, [1, 10, 50, 100, 200, 1000]):
        for values in (*combinations(sizes, 2), *combinations(sizes, 3), sizes, sizes[::-1]):
            assert split_list(",".join(map(str, values)), "batch") == list(map(str, values))


@pytest.mark.parametrize("number", [1000, 1024, 1500, 1536, 2048, 8192, 10_000, 16_384, 32_768, 131_072, 2**22])
@pytest.mark.parametrize("form", ["{:,}", "64,{:,}", "{:,}, 64"])
def test_a_number_with_its_thousands_marked_is_not_split(number, form):
    with pytest.raises(GpucastError, match=f"--seq-len {number:,} may be one number or several. Write {number} for"):
        split_list(form.format(number), "--seq-len")


def test_a_space_settles_it_and_names_are_left_alone():
    assert split_list("8, 192", "batch") == ["8", "192"]
    assert split_list("rtx8,192 , a100", "gpu") == ["rtx8", "192", "a100"]
