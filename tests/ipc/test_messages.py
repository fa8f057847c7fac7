import asyncio

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from hpcseq.ipc import messages
from hpcseq.runs.records import Failure

reports = st.one_of(
    st.builds(messages.Hello, st.text(), st.integers(0, 99), st.text(), st.integers(0, 99)),
    st.builds(messages.Signalled, st.text()),
    st.builds(
        messages.Ended,
        st.integers(0, 99),
        st.text(),
        st.integers(-64, 255),
        st.builds(Failure, st.just("exit"), st.text()),
    ),
)


class Recorder(bytearray):
    write = bytearray.extend

    def is_closing(self):
        return False


def sent(orders):
    link = messages.Link(None, recorder := Recorder(), messages.KeeperOrder)
    for message in orders:
        link.send(message)
    return bytes(recorder)


def heard(data):
    async def listen():
        reader = asyncio.StreamReader()
        reader.feed_data(data)
        reader.feed_eof()
        link, found = messages.Link(reader, None, messages.Report), []
        while message := await link.receive():
            found.append(message)
        return found

    return asyncio.run(listen())


@given(st.lists(reports, max_size=5), st.data())
def test_a_stream_cut_anywhere_gives_its_whole_messages_and_no_other(messages, data):
    stream = sent(messages)
    cut = data.draw(st.integers(0, len(stream)))
    assert heard(stream) == messages
    assert heard(stream[:cut]) == messages[: stream[: cut + 1].count(b"\n")]


@given(st.binary() | st.dictionaries(st.text(), st.integers(0, 9)).map(msgspec.json.encode))
def test_nonsense_ends_the_conversation(nonsense):
    assert heard(nonsense + b"\n" + sent([messages.Saved()])) == []
