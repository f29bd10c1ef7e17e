"""Images in prompts, with tiny random models of three ways to take them in."""

import base64
import io
import json
import re
import statistics

import pytest
import torch
import transformers
from colour_task import ColourTask, logged
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import rl_trainers
from rl_llm import load_model, sequence_log_probs
from rl_llm.conversations import read_demonstrations
from rl_trainers import RunError, Trainer

WORDS = [
    "<end>",
    "<unk>",
    "?",
    "colour",
    "please",
    "blue",
    "green",
    "<image>",
    "<open>",
    "<close>",
    "<video>",
]
TEMPLATE = (
    "{% for m in messages %}{% for p in m.content %}{{ p.text if p.type == 'text' else 'MARK' }} {% endfor %}"
    "{{ '<end> ' if m.role == 'assistant' else '? ' }}{% endfor %}"
)
TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**TEXT, "image_size": 16, "patch_size": 8}
TEXT |= {"vocab_size": len(WORDS), "num_key_value_heads": 2, "initializer_range": 0.1}
TEXT |= {"eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}


def tokenizer(**special):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", extra_special_tokens=special
    )


def llava():
    """Features take the place of embeddings, and that is all."""
    config = transformers.LlavaConfig(
        vision_config=VISION, text_config=TEXT, image_token_index=7, vision_feature_layer=-1
    )
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    words, template = tokenizer(image_token="<image>"), TEMPLATE.replace("MARK", "<image>")
    return config, transformers.LlavaProcessor(pixels, words, chat_template=template, **options)


def gemma3():
    """An image's tokens all see each other."""
    ids = {"image_token_index": 7, "boi_token_index": 8, "eoi_token_index": 9, "mm_tokens_per_image": 4}
    config = transformers.Gemma3Config(vision_config=VISION, text_config=TEXT | {"head_dim": 32}, **ids)
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    words = tokenizer(image_token="<image>", boi_token="<open>", eoi_token="<close>")
    return config, transformers.Gemma3Processor(pixels, words, TEMPLATE.replace("MARK", "<open>"), 4)


class QwenProcessor(transformers.Qwen2VLProcessor):
    """Without the video processor, which needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None):
        self.image_token, self.video_token, self.image_token_id, self.video_token_id = (
            "<image>",
            "<video>",
            7,
            10,
        )
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def qwen2_vl():
    """Images of any size, whose tokens have positions in two dimensions."""
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4}
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 10.0}
    ids = {"image_token_id": 7, "vision_start_token_id": 8, "vision_end_token_id": 9, "video_token_id": 10}
    config = transformers.Qwen2VLConfig(
        vision_config=vision, text_config=TEXT | {"rope_parameters": rope}, **ids
    )
    pixels = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
    words = tokenizer(image_token="<image>", open="<open>", close="<close>")
    return config, QwenProcessor(pixels, words, TEMPLATE.replace("MARK", "<open><image><close>"))


def saved(family, folder):
    config, processor = family()
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # which starts as zeros
            torch.nn.init.normal_(weight)
    model.save_pretrained(folder / "model")
    if family is not qwen2_vl:
        processor.save_pretrained(folder / "model")
    return {"model": folder / "model", "lr": 1e-2} | ({"tokenizer": processor} if family is qwen2_vl else {})


def pictures(folder):
    """Rows of one prompt, so that only the image tells their answers apart."""
    rows = []
    for shade in range(150, 250, 5):
        for answer, colour in {"blue": (0, 0, shade), "green": (0, shade, 0)}.items():
            Image.new("RGB", (16 + 8 * (shade % 2), 16), colour).save(folder / f"{answer}-{shade}.png")
            other = {"blue": "green", "green": "blue"}[answer]
            rows.append({"prompt": "colour", "image": f"{answer}-{shade}.png", "answer": answer})
            rows[-1] |= {"chosen": answer, "rejected": other}
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def first_word(completion, answer):
    return {"blue": -1.0, "green": -1.0, answer: 1.0}.get(completion.partition(" ")[0], 0.0)


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "grpo"])
def test_a_model_learns_what_only_the_image_shows(tmp_path, algorithm):
    rows, settings = pictures(tmp_path), saved(llava, tmp_path)
    settings |= {"dataset": rows} if algorithm != "grpo" else {}
    task = {"task": rows, "reward": first_word, "max_new_tokens": 2} if algorithm != "dpo" else {}
    trainer = rl_trainers.train(algorithm, steps=60, out=tmp_path / "run", quiet=True, **settings | task)
    assert statistics.fmean(trainer.evaluate()) == 1
    assert rl_trainers.main(["export", str(trainer.path), "--out", str(tmp_path / "merged")]) == 0
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "merged").image_token == "<image>"


@pytest.mark.parametrize("family", [llava, gemma3, qwen2_vl])
def test_log_probabilities_are_those_of_the_models_own_forward_pass(tmp_path, family):
    rows, settings = pictures(tmp_path), saved(family, tmp_path)
    images = [Image.open(tmp_path / name) for name in ("blue-150.png", "green-155.png")]
    given = [
        {"prompt": "colour please", "images": each, "completion": "blue green"}
        for each in (images, images[1:])
    ]
    learner = Trainer.create("sft", dataset=given, out=tmp_path / "sft", **settings).algorithm
    batch, processor = learner.collate(learner.examples), learner.images.processor
    found = sequence_log_probs(learner.model, batch["tokens"], batch["mask"])
    for row, ours, mask in zip(given, found, batch["mask"], strict=True):
        parts = [{"type": "image"}] * len(row["images"]) + [{"type": "text", "text": row["prompt"]}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}]) + "blue green <end>"
        inputs = processor(text=[text], images=[row["images"]], return_tensors="pt")
        table = load_model(str(settings["model"]))(**inputs).logits[0, -4:-1].log_softmax(-1)
        torch.testing.assert_close(
            ours[mask], table[range(3), inputs["input_ids"][0, -3:]], atol=1e-4, rtol=0
        )
    # The engine, which pads on the left and goes token by token, agrees with the learner.
    task = {"task": rows, "reward": first_word, "max_new_tokens": 4, "kl_coef": 0.1, "lora_rank": 0}
    for staleness in (0, 1):
        out = tmp_path / f"grpo-{staleness}"
        rl_trainers.train("grpo", steps=1, out=out, quiet=True, max_staleness=staleness, **settings | task)
        assert logged(out, "log_prob_gap")[0] < 1e-4
        assert logged(out, "kl")[0] < 1e-6


def test_every_layout_of_an_image_gives_the_same_example(tmp_path):
    rows = pictures(tmp_path)
    chat = Trainer.create("sft", dataset=rows, out=tmp_path / "run", **saved(llava, tmp_path)).algorithm.chat
    file, text = tmp_path / "blue-150.png", {"type": "text", "text": "colour"}
    url = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()

    def asking(*parts):
        return [{"role": "user", "content": [*parts, text]}]

    layouts = [
        {"prompt": "colour", "image": str(file)},
        {"prompt": "colour", "image": Image.open(io.BytesIO(file.read_bytes())).convert("RGBA")},
        {"prompt": "colour", "images": json.dumps([str(file)])},
        {"prompt": "<image>\ncolour", "image": {"bytes": file.read_bytes(), "path": None}},
        {"prompt": asking({"type": "image"}), "images": [file]},
        {"prompt": asking({"type": "image", "path": str(file)})},
        {"prompt": asking({"type": "image_url", "image_url": {"url": url}})},
    ]
    first, *others = read_demonstrations([each | {"completion": "blue"} for each in layouts], chat)
    assert sum(token < 0 for token in first.tokens) == 4
    assert all(each == first for each in others)


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ({"image": "gone.png"}, {}, "row 1: Cannot read the image .*gone.png"),
        ({"image": b"text"}, {}, "Cannot read the image"),
        ({"image": "https://example.org/a.png"}, {}, "is not fetched"),
        ({"prompt": "<image> <image>"}, {}, "places for 2 images, but the row has 1"),
        ({"prompt": None, "completion": None, "text": "colour"}, {}, "needs a prompt"),
        ({}, {"image_options": {"colours": 3}}, "has no option 'colours'"),
    ],
)
def test_an_image_that_cannot_be_used_is_named(tmp_path, row, settings, cause):
    row = {"prompt": "colour", "completion": "blue", "image": Image.new("RGB", (16, 16))} | row
    with pytest.raises(RunError, match=cause):
        Trainer.create("sft", dataset=[row], out=tmp_path / "run", **saved(llava, tmp_path) | settings)


def test_replies_and_logged_prompts_name_their_images(tmp_path, capsys):
    task = {"task": pictures(tmp_path), "reward": "exact", "max_new_tokens": 2, **saved(llava, tmp_path)}
    run = rl_trainers.train("grpo", steps=1, out=tmp_path / "run", quiet=True, **task).path
    capsys.readouterr()
    assert rl_trainers.main(["eval", str(run), "--replies", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)["replies"][0]["messages"][0]["content"]
    logged_prompt = json.loads((run / "completions.jsonl").read_text().splitlines()[0])["prompt"]
    assert all(re.fullmatch(r"\[image \w+-\d+\.png\]colour.*", each) for each in (shown, logged_prompt))


def test_a_text_model_refuses_images(tmp_path):
    with pytest.raises(RunError, match=r"line 1.*the model reads text"):
        ColourTask(tmp_path / "task").create("sft", tmp_path / "run", dataset=pictures(tmp_path))
