"""A worker that ends loses nothing that an ordinary exit would have saved."""

import bz2
import gzip
import shelve
import zipfile

import pytest


@pytest.mark.core
def test_open_files_and_exit_handlers_are_not_lost(kernel, tmp_path):
    kernel.isolated(f"""
        import atexit, pathlib
        log = open({str(tmp_path / "log")!r}, "w"); log.write("unflushed")
        atexit.register(pathlib.Path({str(tmp_path / "bye")!r}).touch);
    """)
    assert (tmp_path / "log").read_text() == "unflushed"
    assert (tmp_path / "bye").exists()


def test_a_thread_that_is_cut_short_is_named(kernel):
    result = kernel.isolated("""
        import threading, time
        threading.Thread(target=time.sleep, args=[300], name="uploader").start()
    """)
    assert "uploader" in result.stderr


@pytest.mark.core
def test_tensorboard_events_reach_the_disk(kernel, tmp_path):
    kernel.isolated(f"""
        import tensorflow as tf
        writers = [tf.summary.create_file_writer(f"{tmp_path}/{{n}}", max_queue=99) for n in "ab"]
        for writer in writers:
            with writer.as_default():
                for step in range(5): tf.summary.scalar("loss", 1.0, step=step)
    """)
    counts = [path.read_bytes().count(b"loss") for path in sorted(tmp_path.glob("*/events*"))]
    assert counts == [5, 5]


def test_open_archives_are_complete(kernel, tmp_path):
    kernel.isolated(f"""
        import bz2, shelve, zipfile, tensorflow as tf
        folder = {str(tmp_path)!r}
        packed = bz2.open(open(f"{{folder}}/bz2", "wb"), "wt"); packed.write("text")
        archive = zipfile.ZipFile(f"{{folder}}/zip", "w")
        member = archive.open("member", "w"); member.write(b"bytes")
        shelf = shelve.open(f"{{folder}}/shelf", writeback=True)
        shelf["losses"] = []; shelf["losses"].append(1)
        records = tf.io.TFRecordWriter(f"{{folder}}/records", "GZIP"); records.write(b"record")
    """)
    assert bz2.decompress((tmp_path / "bz2").read_bytes()) == b"text"
    assert b"record" in gzip.decompress((tmp_path / "records").read_bytes())
    with zipfile.ZipFile(tmp_path / "zip") as archive, shelve.open(f"{tmp_path}/shelf") as shelf:
        assert (archive.read("member"), shelf["losses"]) == (b"bytes", [1])
