from tests.docs.graph_sample import DRAWING, drawing


def test_the_drawing_is_current():
    assert DRAWING.read_text() == drawing(), "run `./run python -m tests.docs.generated`"
