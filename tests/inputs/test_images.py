import base64
import io
import json
import pickle
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_vision import picture, png

from grpoctl import Image, Message, UsageError, prompt_of, read_tasks
from grpoctl.core.settings import DataSettings

A, B = Image.of(png(1)), Image.of(png(2))


def tasks_of(*rows, whole_rows=False, **settings):
    Path("data").mkdir(exist_ok=True)
    Path("data/a.png").write_bytes(png(1))
    Path("data/b.png").write_bytes(png(2))
    Path("data/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_tasks("data/rows.jsonl", DataSettings(**settings), whole_rows)


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def saved(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ({"prompt": "Q", "image": "a.png"}, [A, "Q"]),
        ({"prompt": "Q", "Images": "['a.png', 'b.png']"}, [A, B, "Q"]),
        ({"prompt": "1<image>2<image>", "images": ["b.png", "a.png"]}, ["1", B, "2", A]),
        ({"prompt": user("Q", {"type": "image"}), "image": "a.png"}, ["Q", A]),
        ({"messages": user({"type": "image", "image": "b.png"}, "Q")}, [B, "Q"]),
        ({"messages": user("Q", {"type": "image_url", "image_url": {"url": A.data_url}})}, ["Q", A]),
        ({"messages": [{"role": "user", "content": "Q", "images": ["a.png"]}]}, [A, "Q"]),
        ({"conversations": [{"from": "human", "value": "<image>\nQ"}], "image": "a.png"}, [A, "\nQ"]),
        ({"prompt": "What is <image> in SVG?"}, ["What is <image> in SVG?"]),
    ],
)
def test_rows_give_their_images_in_place(home, row, parts):
    [message] = prompt_of(*tasks_of(row))
    assert message.parts == parts


@pytest.mark.parametrize("name", ["my\\caf\xe9 1.png", "my/cafe\u0301 1.png", "file://{}/my/caf%C3%A9%201.png"])
def test_a_path_may_be_spelt_as_another_system_does(home, name):
    Path("data/my").mkdir(parents=True)
    Path("data/my/caf\xe9 1.png").write_bytes(png(2))
    assert tasks_of({"prompt": "Q", "image": name.format(Path("data").absolute())})[0].data["images"] == [B]


def test_images_under_another_name_get_a_warning(home, recwarn):
    tasks_of({"prompt": "Rename a.png", "answer": "b.png", "meta": {"kind": 1}})
    tasks_of(row := {"prompt": "Q", "image_path": "a.png"}, images="")
    assert not recwarn
    with pytest.warns(UserWarning, match=r"--set data\.images=image_path"):
        tasks_of(row)
    with pytest.raises(UsageError, match=r"--set data\.images=image_path"):
        tasks_of(row | {"prompt": "<image> Q"})


def test_a_task_is_known_by_the_bytes_of_its_images(home):
    one, other = tasks_of({"prompt": "Q", "image": "a.png"}, {"prompt": "Q", "image": "b.png"})
    assert one.id != other.id and one.id == tasks_of({"prompt": "Q", "images": [A.data_url]})[0].id


def test_a_template_places_the_image_and_never_shows_its_file(home):
    [task] = tasks_of({"image": "a.png", "label": "cat"}, prompt="What is {image}?")
    assert prompt_of(task)[0].parts == ["What is ", A, "?"] and "a.png" not in str(task.data)


def test_the_column_can_be_named_or_left_alone(home):
    row = {"prompt": "Q", "image": "python:3.12", "photo": "b.png"}
    assert prompt_of(*tasks_of(row, images="photo"))[0].images == (B,)
    assert prompt_of(*tasks_of(row, images=""))[0].images == ()
    assert tasks_of(row, whole_rows=True)[0].data == row
    with pytest.raises(UsageError, match=r"data\.images=''"):
        tasks_of(row)


@pytest.mark.parametrize("kind", ["parquet", "folder"])
def test_a_data_set_keeps_the_bytes_of_its_images(home, kind):
    import datasets

    table = datasets.Dataset.from_dict({"prompt": ["Q", "Q"], "image": [{"bytes": png(n)} for n in (1, 2)]})
    table = table.cast_column("image", datasets.Image())
    table.to_parquet(kind) if kind == "parquet" else table.save_to_disk(kind)
    assert [prompt_of(task)[0].parts for task in read_tasks(kind)] == [[A, "Q"], [B, "Q"]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: None, "No such file"),
        (lambda: png(3)[:-200], "is damaged"),
        (lambda: b"<svg/>", "is none of PNG"),
        (lambda: png(3) + bytes(2**25), "larger than 32 MiB"),
        (lambda: saved(PIL.Image.new("1", (9000, 8000))), "9000 x 8000 pixels"),
        (lambda: saved(picture(1), "GIF", save_all=True, append_images=[picture(2)]), "is animated"),
        (lambda: saved(PIL.Image.new("I;16", (4, 4))), "16 bits"),
    ],
)
def test_a_bad_image_is_named_by_its_row(home, content, cause):
    if data := content():
        Path("bad.png").write_bytes(data)
    with pytest.raises(UsageError, match=rf"rows\.jsonl:2: the image '\.\./bad\.png' .*{cause}"):
        tasks_of({"prompt": "Q", "image": "a.png"}, {"prompt": "Q", "image": "../bad.png"})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "<image><image>Q", "image": "a.png"}, "2 places for 1 images"),
        ({"prompt": "<image>Q", "image": None}, "<image> and no image"),
        ({"prompt": user({"type": "image"}, "Q")}, "image part with no image"),
        ({"prompt": user({"type": "image"}, "Q"), "images": ["a.png", "b.png"]}, "1 of its images have no"),
        ({"prompt": "Q", "image": "a.png", "images": ["b.png"]}, "two columns have different images"),
    ],
)
def test_images_and_places_that_do_not_match_are_refused(home, row, cause):
    with pytest.raises(UsageError, match=rf"rows\.jsonl:2: .*{cause}"):
        tasks_of({"prompt": "Q", "image": "a.png"}, row)


def test_a_url_is_fetched_only_where_that_is_allowed(home, monkeypatch):
    asked = []

    class Files(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Files, directory=Path("data").absolute())) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        row = {"prompt": "Q", "image": (url := f"http://127.0.0.1:{server.server_port}/b.png")}
        with pytest.raises(UsageError, match=r"rows\.jsonl:1: .*data\.fetch_images=true"):
            tasks_of(row)
        with pytest.raises(ValueError, match="is not fetched"):
            Message("user", "Q", images=[url])
        assert asked == []
        assert prompt_of(*tasks_of(row, fetch_images=True))[0].images == (B,) and asked == ["/b.png"]
        server.shutdown()


def test_an_image_is_shown_upright_and_on_white():
    (exif := PIL.Image.Exif())[0x0112] = 6  # Taken with the camera on its side.
    assert Image.of(saved(picture(1, (30, 10)), "JPEG", exif=exif)).size == (10, 30)
    assert Image.of(PIL.Image.new("RGBA", (2, 2), (0, 0, 0, 0))).open().getpixel((0, 0)) == (255, 255, 255)


def test_a_message_keeps_an_image_whose_file_is_written_over(home):
    Path("screen.png").write_bytes(png(7))
    message = Message("user", "Now?", images=["screen.png"])
    Path("screen.png").write_bytes(png(8))
    sent = pickle.dumps(message)
    del message
    assert pickle.loads(sent).images[0].read() == png(7) and not home.exists()


@given(st.lists(st.sampled_from([A, B, "x", "<image>", " "]), max_size=6))
def test_parts_keep_their_order_through_json(parts):
    stored = json.dumps(Message.from_parts("user", parts).to_dict())
    assert "".join(Message.of(json.loads(stored)).parts) == "".join(parts)


def test_a_message_takes_parts_as_anthropic_spells_them():
    part = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(png(1)).decode()}}
    assert Message.of(user("a\ufffc", part)[0]).parts == ["a\ufffd", A]
