"""The CPU gives a GPU's answer for each form of instruction, a warp at a time and a thread at a time."""

import ml_dtypes
import numpy as np
import pytest

from tests.backends.instruction_forms import batches, gpu_answers, inputs, name_of, run

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}


def numbers(words, kind):
    dtype = np.dtype(FLOATS[kind])
    with np.errstate(invalid="ignore"):
        return words.astype(f"u{dtype.itemsize}").view(dtype).astype("float64")


def mismatches(form, ours, theirs):
    if not form.relative + form.absolute:
        return ours != theirs
    ours, theirs = numbers(ours, form.result), numbers(theirs, form.result)
    least = float(ml_dtypes.finfo(FLOATS[form.result]).smallest_subnormal)
    return ~np.isclose(ours, theirs, form.relative, max(form.absolute, 2 * least), equal_nan=True)


def differences(forms, results):
    given = inputs(forms[0].operands)
    for form, ours in zip(forms, results, strict=True):
        theirs = gpu_answers()[name_of(form)]
        if len(wrong := np.flatnonzero(mismatches(form, ours, theirs))):
            shown = [
                f"({' '.join(f'{each:x}' for each in given[:, at])}) {ours[at]:x} for {theirs[at]:x}"
                for at in wrong[:3]
            ]
            yield f"{form.code} {len(wrong)} wrong: {'; '.join(shown)}"


@pytest.mark.parametrize("forms", batches(), ids=lambda forms: "-".join(forms[0].operands))
def test_the_cpu_gives_the_gpus_answers(cpu, forms):
    for threads in (64,) if forms[0].needs_a_warp else (64, 1):
        assert list(differences(forms, run(cpu, forms, threads))) == []


def test_the_stored_answers_are_this_gpus(gpu):
    if not gpu.capabilities["clusters"]:
        pytest.skip("the forms are those of Hopper")
    assert [each for forms in batches() for each in differences(forms, run(gpu, forms, 64))] == []
