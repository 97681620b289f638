import json
import re

import pytest

from tests.docs import generated
from tests.docs.pages import BLOCK, PAGES, blocks, file_added_to
from tests.support import ROOT, run_python

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def program_in(page):
    return "\n".join(
        code for language, code in blocks(page) if language == "python" and not file_added_to(code)
    )


@pytest.mark.parametrize("page", list(filter(program_in, PAGES)), ids=lambda page: page.name)
def test_a_pages_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(program_in(page))
    done = run_python("page.py")
    expected = r".*(EagerWarning: .*it runs on the CPU|_inductor.*UserWarning: TensorFloat32).*\n.*\n"
    assert (done.returncode, re.sub(expected, "", done.stderr)) == (0, "")
    assert len(done.stdout.splitlines()) >= program_in(page).count("print(")


def test_every_block_is_of_a_kind_that_is_run():
    assert {language for page in PAGES for language, _ in blocks(page)} == {"python", "sh"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((\S+?)\)", BLOCK.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("section", generated.SECTIONS)
def test_generated_sections_are_current(section):
    path, text = generated.renewed(section)
    assert path.read_text() == text, "run `./run python -m tests.docs.generated`"


def test_the_support_table_has_this_gpu_right(gpu):
    if not (gpu.capabilities["early_launch"] and gpu.capabilities["ranges"]):
        pytest.skip("the table is of a Hopper GPU, with the nvtx extra")
    assert generated.levels_of(gpu) == json.loads(generated.NVIDIA_LEVELS.read_text())
