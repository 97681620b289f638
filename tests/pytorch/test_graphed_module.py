"""`rt.graphed(module)` is a module, and so is one whose `forward` was graphed."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import infinirt_core as rt
from tests.pytorch.support import counts, have_same_bits, small_llama
from tests.pytorch.test_graphed_models import agree, network


def with_forward_replaced(model):
    model.forward = rt.graphed(model.forward)
    return model


def stats_of(model):
    return model if isinstance(model, rt.Graphed) else model.forward


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


each_way = pytest.mark.parametrize("wrap", [rt.graphed, with_forward_replaced])


@each_way
def test_a_parent_reaches_it_as_it_does_the_plain_module(place, wrap):
    plain = nn.Sequential(network(place), nn.Linear(4, 2, device=place))
    parent = copy.deepcopy(plain)
    parent[0] = wrap(parent[0])
    assert list(parent.state_dict()) == list(plain.state_dict()) and repr(parent) == repr(plain)
    assert [name for name, _ in parent.named_modules()] == [name for name, _ in plain.named_modules()]
    changes = (
        lambda each: each.train(),
        lambda each: each.eval(),
        lambda each: each.load_state_dict({name: value + 1 for name, value in each.state_dict().items()}),
        lambda each: each.to(torch.float64),
        lambda each: each[0].register_forward_hook(lambda module, args, out: -out),
    )
    for change in changes:
        outcomes = []
        for each in (parent, plain):
            change(each)
            torch.manual_seed(0)
            outcomes.append([each(x) for x in torch.randn(3, 4, 8, device=place).to(each[1].weight.dtype)])
        assert have_same_bits(*outcomes)
    assert stats_of(parent[0]).stats().replays >= 10


def test_it_shares_the_modules_attributes_and_class(place):
    model = network(place)
    graphed = rt.graphed(model)
    graphed.note, graphed[3].p = "kept", 0.25
    assert isinstance(graphed, nn.Sequential) and (model.note, model[3].p, len(graphed)) == ("kept", 0.25, 5)
    assert graphed.train() is graphed and model.training
    with pytest.raises(AttributeError, match="missing"):
        _ = graphed.missing


def test_the_modules_own_names_win():
    model = nn.Identity()
    model.stats = "the module's"
    graphed = rt.graphed(model)
    assert graphed.stats == "the module's" and graphed.graphed.stats().captures == 0


@each_way
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)), saved_and_loaded]
)
def test_a_copy_has_its_own_weights_and_an_empty_cache(place, wrap, clone):
    plain = network(place)
    model = wrap(copy.deepcopy(plain))
    agree(model, plain, place)
    twin = clone(model)
    assert counts(stats_of(twin)) == (0, 0, 0)
    twin[4].weight.zero_(), twin[4].bias.zero_()
    assert not any(twin(x).any() for x in torch.randn(3, 4, 8, device=place))
    agree(model, plain, place)
    assert (counts(stats_of(twin)), counts(stats_of(model))) == ((1, 2, 1), (1, 5, 1))


@each_way
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=len(model) == 1),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_it_is_exported_and_traced_as_the_plain_module(place, wrap, convert):
    plain = nn.Sequential(nn.Linear(8, 4), nn.Tanh()).to(place)
    parent = nn.Sequential(wrap(copy.deepcopy(plain)))
    agree(parent, plain, place)
    for model in (parent, parent[0]):
        agree(convert(model, torch.ones(4, 8, device=place)), plain, place)


def test_a_parametrisation_that_comes_later_is_applied(place):
    plain = nn.Linear(8, 4, device=place)
    graphed = rt.graphed(copy.deepcopy(plain))
    agree(graphed, plain, place)
    for each in (graphed, plain):
        nn.utils.parametrize.register_parametrization(each, "weight", nn.Tanh())
    agree(graphed, plain, place)


def test_a_transformers_model_is_saved_under_its_own_name(place, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = small_llama(place)
    rt.graphed(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(place)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert have_same_bits(loaded.state_dict(), model.state_dict())


def test_after_a_graph_break_the_compiler_leaves_the_engine_alone(place, monkeypatch):
    from torch._dynamo import convert_frame

    def broken(x):
        torch._dynamo.graph_break()
        return x * 2

    def noting(code, *args, **kwargs):
        files.add(code.co_filename)
        return compile_frame(code, *args, **kwargs)

    files, compile_frame, graphed = set(), convert_frame._compile, rt.graphed(broken)
    monkeypatch.setattr(convert_frame, "_compile", noting)
    compiled = torch.compile(lambda x: graphed(x + 1) + 1, backend="eager")
    for x in torch.randn(4, 3, device=place):
        assert torch.equal(compiled(x), (x + 1) * 2 + 1)
    assert files == {__file__} and graphed.stats().replays == 3
