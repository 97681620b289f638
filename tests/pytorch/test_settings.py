"""Changes each setting of other people's models between calls, and compares with the plain call."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import infinirt_core as rt
from tests.pytorch.support import have_same_bits, reasons, small_bert, small_llama


def llama(place):
    pytest.importorskip("transformers")
    ids = torch.randint(96, (2, 5), device=place)
    return small_llama(place), {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}


def bert(place):
    pytest.importorskip("transformers")
    return small_bert(place), {"input_ids": torch.randint(96, (2, 5), device=place)}


def lora(place):
    peft, (model, given) = pytest.importorskip("peft"), llama(place)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.1, init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", config)
    return model.eval(), given


def vision(name, **options):
    def build(place):
        model = pytest.importorskip("timm").create_model(name, num_classes=4, **options)
        return model.to(place).eval(), {"x": torch.randn(2, 3, 32, 32, device=place)}

    return build


MODELS = {"llama": llama, "bert": bert, "lora": lora, "resnet": vision("test_resnet")}
MODELS["vit"] = vision("test_vit", img_size=32, depth=2)


def others_than(value):
    if isinstance(value, bool) or value is None:
        return [not value]
    if isinstance(value, (int, float)):
        return [value + 1, value * 0]
    if isinstance(value, str):
        return [{"sdpa": "eager", "token": "avg"}.get(value, "other")]
    if isinstance(value, (list, tuple)) and value:
        return [type(value)([other, *value[1:]]) for other in others_than(value[0])]
    return []


def settings_of(model):
    """Each table and key that holds a plain value, for one module of each class, its config and its dicts."""
    modules = {type(each): each for each in model.modules()}.values()
    tables = [vars(each) for each in (*modules, *([model.config] if hasattr(model, "config") else []))]
    tables += [each for table in tables for each in table.values() if type(each) is dict]
    return [(table, key) for table in tables for key in table if others_than(table[key])]


def outcome(call, given):
    torch.manual_seed(0)
    try:
        return call(**given)
    except Exception as error:
        return type(error)


def is_same_outcome(first, second):
    if isinstance(first, type) or isinstance(second, type):
        return first is second
    shapes = [(type(each), len(tree_leaves(each))) for each in (first, second)]
    return shapes[0] == shapes[1] and have_same_bits(first, second)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore")
def test_every_setting_is_followed(place, name):
    model, given = MODELS[name](place)
    graphed, changed = rt.graphed(model), 0
    original, _ = graphed(**given), graphed(**given)
    weights = copy.deepcopy(model.state_dict())
    for table, key in settings_of(model):
        before = table[key]
        for table[key] in others_than(before):
            expected = outcome(model, given)
            assert is_same_outcome(outcome(graphed, given), expected), (key, table[key])
            changed += not is_same_outcome(original, expected)
        table[key] = before
    model.load_state_dict(weights)  # Training has moved the running statistics.
    replays = graphed.stats().replays
    assert have_same_bits(graphed(**given), original) and graphed.stats().replays == replays + 1, reasons(
        graphed
    )
    assert changed >= 5


def test_adapters_are_switched_disabled_and_merged(place):
    model, given = lora(place)
    graphed = rt.graphed(model)

    def agree():
        assert all(have_same_bits(graphed(**given), model(**given)) for _ in range(3))

    for adapter in ("default", "other", "default", "other"):
        model.set_adapter(adapter)
        agree()
    assert graphed.stats().captures == 2, reasons(graphed)
    with model.disable_adapter():
        agree()
    model.merge_adapter()
    agree()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, :3].contiguous() @ x[:1],
        lambda x: x[:, :1].contiguous() @ x[:1],
        lambda x: x[:, :1].contiguous() @ x[:1].squeeze(0),
        lambda x: x[:1] @ x,
        torch.linalg.svdvals,
        lambda x: torch.linalg.svd(x).S,
        lambda x: torch.linalg.matrix_norm(x, 2),
        lambda x: torch.linalg.eigvalsh(x, "U"),
        lambda x: torch.linalg.eigh(x).eigenvalues,
        torch.linalg.eigvals,
    ],
)
def test_a_watch_leaves_composites_on_the_plain_calls_path(place, mode, function):
    graphed = rt.graphed(function)
    with mode():
        for x in torch.randn(4, 5, 48, 48, device=place):
            assert have_same_bits(graphed(x), function(x)), reasons(graphed)


def test_compiled_code_elsewhere_leaves_graphs_alone(place):
    """Dynamo tags each new module, such as a list's slice, with its count of compiled calls."""
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    layers = torch.nn.ModuleList([torch.nn.Linear(4, 4), torch.nn.ReLU()]).to(place)
    graphed, x = rt.graphed(lambda x: layers[:1][0](x)), torch.ones(4, device=place)
    for _ in range(6):
        other = torch.nn.Identity()
        compiled(other(x))
        assert have_same_bits(graphed(x), layers[0](x))
    assert graphed.stats().replays == 5, reasons(graphed)
