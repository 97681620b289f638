"""Four of transformers' pipelines, as the package ships them, each with its default model's shape.

They were chosen before any was tried. Of the tasks in transformers 5.27 whose default model does not generate, they are
the first by the SHA-256 of their names. The line goes around the model.
"""

import numpy as np

from tests.benchmarks.jobs.checkpoints import TINY, WORDS, pretrained, sentence, tokenizer
from tests.benchmarks.jobs.job import job


def task(requests):
    return job(requests, "transformers.pipelines PIL")


def pipeline(env, name, model, **parts):
    import transformers

    parts.setdefault("tokenizer", tokenizer())
    return transformers.pipeline(name, model=env.graphed(model), device=env.place, **parts)


@task(16)
def zero_shot_object_detection(env):
    """google/owlvit-base-patch32."""
    import transformers
    from PIL import Image

    side = env.size(768, 64)
    shape = env.size(
        {}, {"text_config": TINY, "vision_config": TINY | {"image_size": side}, "projection_dim": 64}
    )
    model = pretrained(env, "ForZeroShotObjectDetection", "owlvit", **shape)
    for head in (model.class_head, model.box_head):  # As they come, their weights saturate every score.
        for module in head.children():
            getattr(module, "reset_parameters", tuple)()
    images = transformers.OwlViTImageProcessor(size={"height": side, "width": side})
    words = tokenizer(model_input_names=["input_ids", "attention_mask"])
    detect = pipeline(env, "zero-shot-object-detection", model, tokenizer=words, image_processor=images)
    picture = lambda: Image.fromarray(env.rng.integers(256, size=(480, 640, 3), dtype=np.uint8))
    serve = lambda image, labels: detect(image, candidate_labels=labels, top_k=5)
    return serve, lambda: (picture(), [sentence(env, 1, 2) for _ in range(2)])


@task(60)
def token_classification(env):
    """dbmdz/bert-large-cased-finetuned-conll03-english."""
    large = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
    }
    model = pretrained(env, "ForTokenClassification", "bert", **env.size(large, TINY), num_labels=9)
    return pipeline(env, "token-classification", model), lambda: (sentence(env, 8, 24),)


@task(40)
def document_question_answering(env):
    """impira/layoutlm-document-qa, given the words and their boxes."""
    model = pretrained(env, "ForDocumentQuestionAnswering", "layoutlm", **env.size({}, TINY))
    answer = pipeline(env, "document-question-answering", model)

    def request():
        corners = env.rng.integers(900, size=(env.between(60, 120), 2)).tolist()
        return sentence(env, 4, 8), [(WORDS[x], [x, y, x + 60, y + 20]) for x, y in corners]

    return lambda question, boxes: answer({"image": None, "question": question, "word_boxes": boxes}), request


@task(100)
def feature_extraction(env):
    """distilbert/distilbert-base-cased."""
    model = pretrained(
        env, "", "distilbert", **env.size({}, {"dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 4})
    )
    extract = pipeline(
        env,
        "feature-extraction",
        model,
        tokenizer=tokenizer(model_input_names=["input_ids", "attention_mask"]),
    )
    return lambda text: extract(text, return_tensors=True), lambda: (sentence(env, 8, 24),)
