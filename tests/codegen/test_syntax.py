import ast

from hypothesis import given, settings
from hypothesis import strategies as st

from nestc_codegen.names import LONGEST, Namespace
from nestc_codegen.syntax import literal

TEXT = st.text() | st.text("\"'\\\n {}#é", max_size=200)
CONSTANTS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXT,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(TEXT, inner),
    max_leaves=10,
)


@given(CONSTANTS)
@settings(derandomize=True, deadline=None)
def test_a_constant_reads_back_as_itself_and_never_as_code(value):
    assert ast.literal_eval("\n".join(literal(value).lines())) == value


@given(st.lists(st.text("al_2", min_size=1, max_size=3) | st.text(max_size=60), unique=True))
@settings(derandomize=True, deadline=None)
def test_names_are_distinct_identifiers(names):
    chosen = Namespace(["a"]).claim_all([*names, "class", "class_"])
    assert len(set(chosen.values())) == len(chosen)
    assert chosen["class_"] == "class_"
    for name in chosen.values():
        assert isinstance(ast.parse(name, mode="eval").body, ast.Name)
        assert name not in ("a", "l") and name[0] != "_" and len(name) <= LONGEST
