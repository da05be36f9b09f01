"""Images are read as a viewer shows them, and a line with a bad one is named."""

import json

import numpy as np
import pytest
from PIL import Image
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas
from transformers.models.llava.image_processing_pil_llava import LlavaImageProcessorPil
from transformers.utils.chat_template_utils import render_jinja_template

from mxla.config.families import VisionConfig
from mxla.data.chat.conversations import ChatFormat
from mxla.data.images.tiling import ImageTiling, tiles_of
from mxla.data.sampling.show import marked_documents
from mxla.data.store.conversion import prepare_files
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.opening import open_vit
from tests.families.cases import VIT, asked, config_of, data_of, noise, prose, write_lines

SQUARE = VisionConfig(**VIT)
COLOURS = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
GREYS = COLOURS[..., :1].repeat(3, axis=2)


def data_at(folder, lines, *settings):
    own = {"data": {"paths": write_lines(folder / "a.jsonl", lines), "validation_fraction": 0}, "train.seq_len": 200}
    return data_of(config_of("vision", own, {"model.vision.image_token": None}, *settings))


def turned(orientation):
    (exif := Image.Exif())[274] = orientation
    return {"exif": exif}


@pytest.mark.parametrize(
    ("image", "options", "wanted"),
    [
        (Image.fromarray(GREYS[..., 0]), {}, GREYS),
        (Image.fromarray(GREYS[..., 0].astype(np.uint16) * 257), {}, GREYS),
        (Image.fromarray(COLOURS).convert("CMYK"), {"format": "TIFF"}, COLOURS),
        (
            Image.fromarray(np.dstack([COLOURS, 255 * np.eye(12, dtype=np.uint8)])),
            {},
            np.where(np.eye(12)[..., None], COLOURS, 255),
        ),
        (Image.fromarray(np.full((12, 12, 2), [0, 51], np.uint8)), {}, np.full((12, 12, 3), 204)),
        (
            Image.fromarray(np.eye(12, dtype=np.uint8)).convert("P"),
            {"transparency": 0},
            np.where(np.eye(12)[..., None], [1] * 3, 255),
        ),
        (Image.fromarray(np.rot90(COLOURS)), turned(6), COLOURS),
        (Image.fromarray(COLOURS[:, ::-1]), turned(2) | {"format": "WEBP", "lossless": True}, COLOURS),
    ],
)
def test_an_image_is_read_as_it_is_shown(image, options, wanted, tmp_path):
    image.save(tmp_path / "a.png", **options)
    assert np.array_equal(tiles_of(str(tmp_path / "a.png"), (1, 1), SQUARE), [wanted])


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
@pytest.mark.parametrize("size", [(47, 30), (9, 20)], ids=str)
def test_a_tile_is_transformers(fit, size, tmp_path):
    square = {"height": 12, "width": 12}
    theirs = LlavaImageProcessorPil(
        size=square if fit == "stretch" else {"shortest_edge": 12}, crop_size=square, do_pad=fit == "pad"
    )
    wanted = theirs(
        Image.open(path := noise(tmp_path / "a.png", *size)), do_normalize=False, do_rescale=False
    ).pixel_values
    assert np.array_equal(tiles_of(path, (1, 1), VisionConfig(**VIT, fit=fit)), np.moveaxis(wanted, 1, 3))


@pytest.mark.parametrize("resample", range(6))
def test_an_encoders_own_filter_resizes_its_images(resample, tmp_path):
    theirs = LlavaImageProcessorPil(size={"shortest_edge": 12}, crop_size=(12, 12), resample=resample)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "clip_vision_model", "image_size": 12, "patch_size": 4}')
    path = noise(tmp_path / "a.png", 47, 30)
    wanted = theirs(Image.open(path), do_normalize=False, do_rescale=False).pixel_values
    vision = VisionConfig(**open_vit(str(tmp_path)).settings)
    assert np.array_equal(tiles_of(path, (1, 1), vision), np.moveaxis(wanted, 1, 3))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_the_grid_of_tiles_is_internvls(form, tmp_path):
    for width, height in np.random.default_rng(0).integers(1, 60, (60, 2)).tolist() + [[n, n] for n in (16, 17, 26)]:
        Image.new("L", (height, width)).save(tmp_path / "a.jpg", form, **turned(8))
        wanted = get_optimal_tiled_canvas((height, width), (12, 12), 1, 9)
        assert ImageTiling.of(VisionConfig(**VIT, tiles=9, fit="stretch")).grid(str(tmp_path / "a.jpg")) == wanted


def test_truncation_never_cuts_an_image(tmp_path):
    noise(tmp_path / "a.png", 12, 12)
    lines = [asked("<image>?", "y" * 300, image="a.png"), asked("x" * 192 + "<image>?", "n", image="a.png")]
    data, _ = data_at(tmp_path, lines, {"data.overlong": "truncate"})
    batch = data.batch([0])
    assert data._per_epoch == [1] and batch["tiles"] == 1 and batch["labels"][0, -1] == ord("y")


def test_only_the_reply_of_an_example_with_an_image_is_trained_on(tmp_path):
    noise(tmp_path / "a.png", 12, 12)
    data, tokenizer = data_at(tmp_path, [asked("<image>?", "yes", image="a.png")])
    stream = data.sources[0].stream
    labels = stream.read(0, len(stream))[stream.trained(0, len(stream))]
    assert labels.tolist() == [*b"yes", tokenizer.end]


def test_tiles_and_their_tags_come_in_order(tmp_path):
    Image.fromarray(np.hstack([COLOURS, GREYS])).save(tmp_path / "wide.png")
    Image.fromarray(COLOURS).save(tmp_path / "small.png")
    line = asked("<image> or <image>?", "Both", images=["wide.png", str(tmp_path / "small.png")])
    data, tokenizer = data_at(tmp_path, [line], {"model.vision": {"tiles": 2, "tile_tags": True}})
    batch, tile = data.batch([0]), "<image> x 4 "
    assert marked_documents(batch, 0, tokenizer) == [
        f"user:\n<tile_1>{tile}<tile_2>{tile}<tile_global_thumbnail>{tile}or <tile_1>{tile}?<|endoftext|>"
        "assistant:\n⟦Both<|endoftext|>⟧"
    ]
    assert batch["tiles"] == 4 and np.array_equal(batch["images"][0, [0, 1, 3]], [COLOURS, GREYS, COLOURS])


def test_every_spelling_gives_the_same_sample(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    noise(tmp_path / "é [1].png"), noise(tmp_path / "elsewhere/b.png")

    def parts(**image):
        question = {"role": "user", "content": [image, {"type": "text", "text": "What?"}]}
        return {"messages": [question, {"role": "assistant", "content": [{"type": "text", "text": "Ok"}]}]}

    wanted = data_at(tmp_path, [plain := asked("<image>\nWhat?", image="é [1].png")])[0].batch([0])
    (tmp_path / "list.json").write_text(json.dumps([plain], indent=2))
    for line, *settings in (
        [parts(type="image") | {"images": ["é [1].png"]}],
        [parts(type="image", path="é [1].png")],
        [parts(type="image_url", image_url={"url": "é [1].png"})],
        [
            {"prompt": "<image>\nWhat?", "completion": "Ok", "Image": "b.png"},
            {"data.image_folder": tmp_path / "elsewhere"},
        ],
        [{}, {"data.paths": tmp_path / "list.json"}],
    ):
        np.testing.assert_equal(data_at(tmp_path, [line], *settings)[0].batch([0]), wanted)


def test_text_and_images_are_blended(tmp_path):
    paths = [
        write_lines(tmp_path / "b.jsonl", [asked("<image>", image=noise(tmp_path / "a.png")), asked("No image")]),
        prose(tmp_path),
    ]
    batch = data_at(tmp_path, [], {"data": {"paths": paths, "weights": [1, 1]}})[0].batch(range(8))
    assert sorted(batch["tiles"]) == [0] * 6 + [1] * 2 and np.array_equal(
        batch["images"].any(axis=(1, 2, 3, 4)), batch["tiles"]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (asked("<image>", image="none.png"), "there is no image .*none.png"),
        (asked("<image>", image="a.jsonl"), "a.jsonl' is no image"),
        (asked("<image>", image="."), "cannot be read: Is a directory"),
        (asked("<image>", image="huge.pbm"), "huge.pbm' has more than 67,108,864 pixels"),
        (asked("<image>", image="vast.pbm"), "vast.pbm' has more than 67,108,864 pixels"),
        (asked("<image>", image="short.png"), "short.png' cannot be read: .*truncated"),
        (asked("<image>", image="s3://bucket/a.png"), "an image is given by its file's path"),
        (asked("<image>", image={"bytes": "x"}), "an image is given by its file's path"),
        (asked("What?", image="a.png"), "<image> stands 0 times in the text, but there are 1 images"),
        (asked("<image><image>", image="a.png"), "<image> stands 2 times in the text, but there are 1 images"),
        (asked("<image>"), "<image> stands 1 times in the text, but there are 0 images"),
        (asked("Draw", "<image>", image="a.png"), "<image> stands in a reply"),
        (asked("<image>" * 4, images=["a.png"] * 4), "it has 4 images, but model.vision.images=3"),
        ({"text": "<image>", "image": "a.png"}, "an image needs a conversation"),
    ],
)
def test_a_bad_image_is_named_by_file_and_line_or_skipped(line, message, tmp_path, caplog):
    good = asked("<image>", image=noise(tmp_path / "a.png"))
    (tmp_path / "short.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    for name, side in (("huge", 10_000), ("vast", 10**6)):
        (tmp_path / f"{name}.pbm").write_bytes(b"P4 %d %d " % (side, side))
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        data_at(tmp_path, [good, line])[0].batch([0, 1])
    batch = data_at(tmp_path, [good, line], {"data.skip_bad_lines": True})[0].batch([0, 1])
    assert "a.jsonl, line 2" in caplog.text and set(batch["loss_mask"].sum(axis=1)) - {0} == {3}


def test_images_that_nothing_would_read_are_refused(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [asked("No image", image=None), asked("<image>", image="a.png")])
    with pytest.raises(InputError, match="line 2: it names images, which would be lost"):
        prepare_files([path], str(tmp_path / "a"), {}, None)


def test_an_exported_template_takes_parts_as_training_does():
    template, turn = ChatFormat(Tokenizer()), [{"type": "image"}, {"type": "text", "text": "<b>\n"}]
    wanted = template.render([{"role": "user", "content": "<image>\n<b>\n"}], prompt=True)
    for content in (turn, "<image>\n<b>\n"):
        chats, names = [[{"role": "user", "content": content}]], {"eos_token": "<|endoftext|>"}
        assert render_jinja_template(chats, chat_template=template.taking_parts(), add_generation_prompt=True, **names)[
            0
        ] == [wanted]
