"""Templates, streamed text and buckets."""

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from pardec.cli.terminal import inert
from pardec.text.batching import bucket
from pardec.text.tokenizer import TransformersTokenizer, load_tokenizer
from pardec.text.transcript import Transcript


@pytest.fixture(scope="module")
def tokenizer(chat_folder):
    return load_tokenizer(chat_folder)


def test_one_start_token_and_no_stripping(tokenizer):
    assert tokenizer.decode(tokenizer.encode(" Hi \n", raw=False)) == "<s>[user] Hi \n[assistant]"
    assert tokenizer.decode(tokenizer.encode(" Hi \n", raw=True)) == "<s> Hi \n"


def test_a_chat_without_its_template_is_plain_text_with_a_warning(tokenizer, caplog):
    chat = [{"role": "system", "content": "A"}, {"role": "user", "content": "B"}]
    assert tokenizer.decode(tokenizer.encode(chat, raw=False)) == "<s>[system]A[user]B[assistant]"
    assert not caplog.text
    assert tokenizer.decode(tokenizer.encode(chat, raw=True)) == "<s>A\n\nB"
    assert "without its roles" in caplog.text


def streamed(transcript, tokens):
    pieces = []
    for token in tokens:
        transcript.add(token)
        pieces.append(transcript.release(finished=transcript.stopped))
        if transcript.stopped:
            return pieces
    return [*pieces, transcript.release(finished=True)]


def test_half_characters_are_held_back(tokenizer):
    tokens = tokenizer.encode("né🙂!", raw=True)[1:]
    assert streamed(Transcript(tokenizer, ()), tokens) == ["n", "", "é", "", "", "", "🙂", "!", ""]
    assert "".join(streamed(Transcript(tokenizer, ()), tokens[:-2])) == tokenizer.decode(tokens[:-2])


def test_the_start_of_a_stop_string_is_held_back_until_it_is_none(tokenizer):
    tokens = tokenizer.encode("aab aaé z", raw=True)[1:]
    assert streamed(Transcript(tokenizer, ["aaé"]), tokens) == ["", "", "aab", " ", "", "", "", ""]


def test_a_continuation_keeps_its_leading_space():
    backend = Tokenizer(models.WordLevel({"▁Hello": 0, "▁world": 1}, unk_token="▁Hello"))
    backend.decoder = decoders.Metaspace()
    tokenizer = TransformersTokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert "".join(streamed(Transcript(tokenizer, (), context=[0]), [1, 1])) == " world world"
    assert "".join(streamed(Transcript(tokenizer, ()), [1, 1])) == "world world"


def test_buckets():
    assert [bucket(length, 3000) for length in (1, 512, 513, 2048, 2049)] == [512, 512, 1024, 2048, 3000]


def test_escape_sequences_are_shown_and_not_obeyed():
    assert inert("a\x1b[2J\rb\tc\né") == "a\\x1b[2J\\rb\tc\né"
