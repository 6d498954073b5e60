"""Sounds and images as people save them, and the records that name them."""

import gc
import io
import json
import logging
import struct

import av
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from commands import run
from PIL import Image
from source_checkpoints import RATE, picture, tune, write_wave
from training_runs import write_jsonl

import pardec
from pardec.media.audio import in_windows, read_audio
from pardec.media.images import read_image
from pardec.runtime.settings import Settings
from pardec.text.prompts.files import PromptFile
from pardec.text.prompts.sources import open_prompts


def hum(rate, seconds=1):
    return (0.4 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)).astype(np.float32)


def assert_is_the_hum(samples):
    """A lossy codec may add a little silence."""
    middle = samples[RATE // 4 : 3 * RATE // 4]
    assert 0.98 * RATE <= len(samples) <= 1.1 * RATE
    assert 2 * np.abs(np.fft.rfft(middle)).argmax() == 440
    assert middle.std() == pytest.approx(0.4 / 2**0.5, rel=0.06)


@pytest.mark.parametrize(
    ("suffix", "codec", "rate", "layout"),
    [
        ("wav", "pcm_u8", 8000, "mono"),
        ("wav", "pcm_s24le", 96_000, "5.1"),
        ("flac", "flac", 22_050, "stereo"),
        ("mp3", "mp3", 44_100, "stereo"),
        ("m4a", "aac", 44_100, "stereo"),
        ("webm", "libopus", 48_000, "mono"),
    ],
)
def test_any_format_rate_and_number_of_channels(tmp_path, suffix, codec, rate, layout):
    path = tmp_path / f"a sound: ü.{suffix}"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(hum(rate), (stream.layout.nb_channels, 1)), "fltp", layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert_is_the_hum(read_audio(path, RATE))
    assert_is_the_hum(read_audio({"bytes": path.read_bytes(), "path": None}, RATE))


def test_a_title_in_latin_1_is_no_obstacle(tmp_path):
    plain = write_wave(tmp_path / "a.wav", hum(RATE)).read_bytes()
    title = b"INFOINAM" + struct.pack("<I", 6) + "café\0\0".encode("latin-1")
    chunks = plain[8:36] + b"LIST" + struct.pack("<I", len(title)) + title + plain[36:]
    assert_is_the_hum(read_audio(b"RIFF" + struct.pack("<I", len(chunks)) + chunks, RATE))


def test_samples_come_with_their_rate():
    stereo = np.stack([hum(44_100)] * 2)
    for given in ((stereo, 44_100), (stereo.T, 44_100), {"array": hum(8000), "sampling_rate": 8000}):
        assert_is_the_hum(read_audio(given, RATE))


def test_no_window_is_a_mere_moment():
    assert min(map(len, in_windows(np.zeros(RATE + 1), RATE))) >= RATE // 7


def test_sounds_that_are_refused(tmp_path):
    header = write_wave(tmp_path / "long.wav", hum(1000), 1000).read_bytes()[:40]
    with (tmp_path / "long.wav").open("wb") as file:
        file.write(header + struct.pack("<I", size := 4 * 3600 * 2000))
        file.truncate(size)
    (tmp_path / "list.m3u8").write_text(
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/a.wav\n#EXT-X-ENDLIST\n"
    )
    write_wave(tmp_path / "a.wav", hum(RATE))
    Image.fromarray(picture()).save(tmp_path / "picture.png")
    for given, message in [
        (tmp_path / "long.wav", "longer than 3 hours"),
        (tmp_path / "list.m3u8", "Cannot read"),
        (tmp_path / "picture.png", "no sound in"),
        (tmp_path / "missing.wav", "not a file"),
        (tmp_path, "not a file"),
        (b"just words", "Cannot read the audio"),
        (b"", "Cannot read the audio"),
        (write_wave(tmp_path / "empty.wav", np.zeros(0)), r"empty.wav is empty|Cannot read"),
        ((3000 * hum(RATE), RATE), "Scale them"),
        (hum(RATE), "sample rate"),
        ((np.zeros(9, np.int16), RATE), "Give floats"),
        ((np.full(9, np.nan), RATE), "not finite"),
    ]:
        with pytest.raises(pardec.UsageError, match=message):
            read_audio(given, RATE)


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_images_are_upright_and_have_8_bits():
    pixels = picture()
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone saves a photo that was taken upright
    assert np.array_equal(read_image(encoded(Image.fromarray(np.rot90(pixels)), "PNG", exif=exif)), pixels)
    deep = Image.fromarray(pixels[..., 0].astype(np.uint16) * 257)
    assert np.array_equal(read_image(encoded(deep, "PNG")), pixels[..., 0])


def test_every_mode_gives_the_same_tiles(smolvlm):
    model = pardec.load(smolvlm, lazy=True)
    grey = Image.fromarray(np.tile(np.arange(0, 240, 6, np.uint8), (20, 1)))
    clear = Image.new("RGBA", (40, 20), (0, 0, 0, 0))

    def tiles(image):
        return model.request("", Settings(image=image)).source.inputs

    for mode, format in (
        ("P", "GIF"),
        ("RGB", "BMP"),
        ("CMYK", "TIFF"),
        ("LA", "PNG"),
        ("RGB", "JPEG"),
        ("RGB", "WEBP"),
    ):
        np.testing.assert_allclose(tiles(encoded(grey.convert(mode), format)), tiles(grey), atol=0.05)
    assert (tiles(encoded(clear, "PNG")) == 1).all(), "what is transparent is white"


def test_images_that_are_refused(tmp_path):
    whole = encoded(Image.fromarray(picture()), "PNG")
    for given, message in [
        (encoded(Image.new("1", (10_000, 10_000)), "PNG"), "pixels in the image. Scale it down"),
        (whole[:200], "Give a whole file"),
        (b"<svg/>", "Save it as one of PNG"),
        (picture() / 255, "uint8"),
        ("https://example.invalid/a.png", "Download it first"),
    ]:
        with pytest.raises(pardec.UsageError, match=message):
            read_image(given)


def requests_of(folder, source, **options):
    model = pardec.load(folder, lazy=True)
    with open_prompts(source, **options) as prompts:
        records = list(prompts)
    del prompts
    if not isinstance(source, list) and source.is_dir():
        gc.collect()  # a record outlives its data set
    return [model.request_of(record, Settings(max_new_tokens=1)) for record in records]


def test_a_transcript_is_no_prompt_in_any_kind_of_set(whisper, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for name in ("folder", "parquet"):
        (tmp_path / name).mkdir()
    sound = write_wave(tmp_path / "folder" / "a.wav", tune(0.5))
    (tmp_path / "folder" / "metadata.csv").write_text("file_name,text\na.wav,what it says\n")
    table = pa.Table.from_pylist([{"audio": {"bytes": sound.read_bytes(), "path": "gone.wav"}, "text": "what it says"}])
    features = {"audio": {"_type": "Audio"}, "text": {"dtype": "string", "_type": "Value"}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, tmp_path / "parquet" / "test.parquet")
    (tmp_path / "a.csv").write_text("audio,text\nfolder/a.wav,what it says\n")
    bare = write_jsonl(tmp_path / "bare.jsonl", [{"audio": "folder/a.wav"}])

    expected = pardec.load(whisper, lazy=True).request("", Settings(audio=sound))
    for source in (
        tmp_path / "folder",
        tmp_path / "parquet",
        tmp_path / "parquet/test.parquet",
        tmp_path / "a.csv",
        bare,
    ):
        (request,) = requests_of(whisper, source)
        assert request.tokens == expected.tokens and np.array_equal(request.source.inputs, expected.source.inputs)
    assert len(requests_of(whisper, [{"audio": sound, "prompt": "so far"}])[0].tokens) > len(expected.tokens)


@pytest.mark.parametrize("text", ["audio\na.wav\n", "Recordings\n\nid;Audio;reference\n1;a.wav;what it says\n"])
def test_a_table_of_sounds_needs_no_text(whisper, chat_folder, tmp_path, text):
    sound = write_wave(tmp_path / "a.wav", tune(0.5))
    (tmp_path / "a.csv").write_text(text)
    (request,) = requests_of(whisper, tmp_path / "a.csv")
    expected = pardec.load(whisper, lazy=True).request("", Settings(audio=sound))
    assert request.tokens == expected.tokens and np.array_equal(request.source.inputs, expected.source.inputs)
    with pytest.raises(pardec.UsageError, match="there is no field prompt"):
        requests_of(chat_folder, tmp_path / "a.csv")


def test_a_sound_is_never_left_out_or_misread_in_silence(whisper, tmp_path, caplog):
    sound = write_wave(tmp_path / "a.wav", tune(2.5))
    requests_of(whisper, [{"audio": str(sound), "language": "de", "task": "translate"}])
    assert "its language is not applied" in caplog.text and "its task is not applied" in caplog.text
    with pytest.raises(pardec.UsageError, match="Give it to --audio"):
        requests_of(whisper, sound)
    with pytest.raises(pardec.UsageError, match="overrides of generate_many"):
        list(pardec.load(whisper).generate_many([{"audio": sound}], audio=sound))
    for flags, message in [(["--audio", sound], "Give one --audio"), (["--trace", tmp_path / "a.html"], "one chunk")]:
        done = run("decode", "--model", whisper, "--audio", sound, *flags)
        assert (done.returncode, done.stdout) == (1, "") and message in done.stderr


def test_a_column_of_prompts_comes_before_one_of_images(tmp_path):
    (tmp_path / "a.csv").write_text("Image\n\nid,prompt\n1,Hi\n")
    book = openpyxl.Workbook()
    for sheet, cells in ((book.active, ["image", "a.png"]), (book.create_sheet(), ["prompt", "Hi"])):
        for cell in cells:
            sheet.append([cell])
    book.save(tmp_path / "both.xlsx")
    del book[book.sheetnames[1]]
    book.save(tmp_path / "images.xlsx")
    for name in ("a.csv", "both.xlsx"):
        assert [each.opening for each in PromptFile(tmp_path / name)] == ["Hi"]
    assert [list(each.media) for each in PromptFile(tmp_path / "images.xlsx")] == [["image"]]

    (tmp_path / "twice.csv").write_text("image,image\na.png,b.png\n")
    with pytest.raises(pardec.UsageError, match="two columns are called image"):
        list(PromptFile(tmp_path / "twice.csv"))


def test_a_folder_of_csv_files_has_no_features_and_still_loads(chat_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "test.csv").write_text("prompt\nHi\n")
    assert len(requests_of(chat_folder, tmp_path / "set")) == 1


def test_what_a_model_does_not_read_is_named(chat_folder, smolvlm, caplog):
    with caplog.at_level(logging.WARNING):
        (request,) = requests_of(chat_folder, [{"prompt": "Hi", "image": "missing.png"}])
        assert request.source is None and "does not read a record's image" in caplog.text
        (request,) = requests_of(smolvlm, [{"query": "Which?", "image": picture(), "system": "Be brief."}])
        assert "its query is not part of the prompt" in caplog.text
    assert "Be brief." in pardec.load(smolvlm, lazy=True).tokenizer.decode(request.tokens)
    with pytest.raises(pardec.UsageError, match="--field"):
        requests_of(chat_folder, [{"query": "Which?", "image": "missing.png"}])
