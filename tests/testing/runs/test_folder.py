"""Saving into a folder: no run is lost or mixed, and no other file is harmed."""

import errno
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tenspan as ts
from tenspan import testing as tt
from tenspan.testing.runs import format1
from tests.support.common import run_python
from tests.support.runs import GOLDENS, assert_same, contents, edited, sample, toy_run


@pytest.fixture(params=["format 1", "format 2"])
def folder(request, tmp_path):
    """The sample `fp32`, beside a file of the user's."""
    if request.param == "format 1":
        shutil.copytree(GOLDENS / "fp32", tmp_path / "golden")
    else:
        sample("fp32").save(tmp_path / "golden")
    (tmp_path / "golden" / "README.md").write_text("mine")
    return tmp_path / "golden"


def test_saving_again_drops_stale_files(folder):
    folder.chmod(0o750)
    inode = folder.stat().st_ino
    edited(sample("fp32"), keep=()).save(folder)
    assert sorted(os.listdir(folder)) == ["README.md", "run.safetensors"]
    assert tt.Run.load(folder)[0].logits is None
    assert os.listdir(folder.parent) == ["golden"]
    assert (folder.stat().st_ino, folder.stat().st_mode & 0o777) == (inode, 0o750)


def test_a_log_that_is_open_beside_a_run_loses_nothing(folder):
    with (folder / "engine.log").open("w") as log:
        toy_run().save(folder)
        log.write("done")
    assert (folder / "engine.log").read_text() == "done"


def test_saving_again_keeps_the_users_files_and_the_old_mapping(folder):
    (folder / "notes").mkdir()
    (folder / "notes" / "meta.json").write_text("mine")
    (link := folder.with_name("link")).symlink_to(folder)
    old = tt.Run.load(folder)
    edited(old, keep=()).save(link)
    assert sorted(os.listdir(folder)) == ["README.md", "notes", "run.safetensors"]
    assert (folder / "notes" / "meta.json").read_text() == "mine"
    assert sorted(os.listdir(folder.parent)) == ["golden", "link"]
    assert_same(old, sample("fp32"))  # it still maps the old files


def test_saving_into_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps in (2, 3):
        toy_run(steps=steps).save(".")
        assert_same(tt.Run.load("."), toy_run(steps=steps))


def test_a_file_that_the_run_links_to_is_left_as_it_is(tmp_path):
    sample("fp32").save(tmp_path / "shared")
    (tmp_path / "run.safetensors").symlink_to("shared/run.safetensors")
    toy_run().save(tmp_path)
    assert_same(tt.Run.load(tmp_path), toy_run())
    assert_same(tt.Run.load(tmp_path / "shared"), sample("fp32"))


@pytest.mark.parametrize("name", [*format1.FILES, "run.safetensors"])
def test_a_users_file_with_the_name_of_a_runs_is_never_changed(name, tmp_path):
    if name == "meta.json":
        (tmp_path / name).write_text('{"format": 1}')
    else:
        ts.save(tmp_path / name, np.arange(3) if name.endswith(".npy") else {"w": np.arange(3)})
    before = contents(tmp_path)
    if name in ("output_tokens.npy", "run.safetensors"):
        with pytest.raises(FileExistsError, match=name):
            toy_run().save(tmp_path)
        assert contents(tmp_path) == before
    else:
        for _ in range(2):
            toy_run().save(tmp_path)
        assert_same(tt.Run.load(tmp_path), toy_run())
        assert contents(tmp_path)[name] == before[name]


def test_a_users_file_among_those_of_format_1_is_not_deleted(tmp_path):
    folder = shutil.copytree(GOLDENS / "fp16", tmp_path / "golden")
    np.save(folder / "logits_context.npy", np.arange(3))
    before = contents(folder)
    with pytest.raises(FileExistsError, match=r"logits_context\.npy"):
        toy_run().save(folder)
    assert contents(folder) == before


def test_a_safetensors_file_under_another_name_is_not_taken_for_a_run(tmp_path):
    ts.save(tmp_path / "mine.safetensors", {"w": np.arange(3)})
    (tmp_path / "mine.safetensors").rename(tmp_path / "output_tokens.npy")
    with pytest.raises(FileExistsError):
        toy_run().save(tmp_path)


@pytest.mark.parametrize("name", ["file", "file/below"])
def test_a_file_is_no_folder(name, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(NotADirectoryError, match="this is a file"):
        toy_run().save(tmp_path / name)
    assert contents(tmp_path) == {"file": b"mine"}


def test_a_damaged_file_of_a_run_can_be_saved_over(tmp_path):
    toy_run().save(tmp_path)
    os.truncate(tmp_path / "run.safetensors", 100)
    toy_run().save(tmp_path)
    assert_same(tt.Run.load(tmp_path), toy_run())


def test_a_run_with_no_outputs_replaces_only_another_such_run(folder):
    before, blank, empty = contents(folder), sample("fp32").blank(), sample("fp32").blank()
    empty.add(0, [])
    for run in (blank, empty):
        with pytest.raises(ValueError, match="no outputs"):
            run.save(folder)
        run.save(folder.parent / "prompts")
    assert contents(folder) == before


def test_format_1_written_later_makes_the_folder_ambiguous(tmp_path):
    sample("fp32").save(tmp_path)
    shutil.copytree(GOLDENS / "bug_mask", tmp_path, dirs_exist_ok=True)
    with pytest.raises(ts.FormatError, match=r"both run\.safetensors and output_tokens\.npy"):
        tt.Run.load(tmp_path)
    toy_run().save(tmp_path)
    assert os.listdir(tmp_path) == ["run.safetensors"]
    assert_same(tt.Run.load(tmp_path), toy_run())


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("name", ["golden", "new/below", "."])
def test_an_interrupted_save_leaves_no_trace(folder, name, error, monkeypatch):
    def fail(_):
        raise error

    before = contents(folder.parent)
    monkeypatch.setattr(os, "fsync", fail)  # Some file systems report a full disk only here.
    with pytest.raises(type(error)):
        toy_run().save(folder.parent / name)
    assert contents(folder.parent) == before


@pytest.mark.parametrize("steps", [1, 8])  # The smaller file is written only as it is closed.
def test_a_full_disk_leaves_no_trace(folder, steps, monkeypatch):
    def open_on_a_full_disk(path, mode="r", real=Path.open):
        return real(Path("/dev/full") if mode == "wb" else path, mode)

    before = contents(folder)
    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
    with pytest.raises(OSError, match="No space left"):
        toy_run([[1]], steps=steps).save(folder)
    monkeypatch.undo()
    assert contents(folder) == before


def test_no_writer_hides_a_file_size_limit(folder):
    """Each limit is one byte short, so only the very last write fails."""
    code = f"""
        import contextlib, io, os, resource
        import numpy as np
        import tenspan as ts
        from tenspan import testing as tt
        from tenspan.cli.app import app

        run, t, trace = tt.Run.load({str(GOLDENS / "fp16")!r}), np.arange(300), tt.Trace()
        trace.add("t", t)

        def page(name):
            with contextlib.redirect_stdout(io.StringIO()):
                paths = [{str(GOLDENS / "fp16")!r}] * 2
                if app(["verify", *paths, "--html", name], standalone_mode=False) == 2:
                    raise OSError

        writers = {{
            "golden": run.save,
            "a.npy": lambda name: ts.save(name, t),
            "a.bin": lambda name: ts.save(name, t),
            "a.npz": lambda name: ts.save(name, {{"t": t}}),
            "a.safetensors": lambda name: ts.save(name, {{"t": t}}),
            "trace.safetensors": trace.save,
            "page.html": page,
        }}
        os.chdir({str(folder.parent)!r})
        os.mkdir("whole")
        soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        for name, write in writers.items():
            write(whole := f"whole/{{name}}")
            size = os.path.getsize(whole + "/run.safetensors" * (name == "golden"))
            resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, hard))
            with contextlib.suppress(OSError):
                write(name)
                print(name, "returned")
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    """
    before = contents(folder)
    assert run_python(code) == ""
    assert (contents(folder), sorted(os.listdir(folder.parent))) == (before, ["golden", "whole"])


def test_a_save_that_is_killed_at_any_step_leaves_one_whole_run(folder):
    """A step is any call that Python's audit hooks see, such as opening, renaming or deleting."""
    code = f"""
        import itertools, os, shutil, sys
        from tenspan import testing as tt

        run = tt.Run.load({str(GOLDENS / "t5_bf16")!r})
        for step in itertools.count():
            copy = shutil.copytree({str(folder)!r}, f"{folder}-{{step}}")
            if not (child := os.fork()):
                events = itertools.count()
                sys.addaudithook(lambda *_: next(events) == step and os.kill(os.getpid(), 9))
                run.save(copy)
                os._exit(0)
            if (status := os.waitpid(child, 0)[1]) != 9:
                print(step, status)
                break
    """
    last, status = map(int, run_python(code).split())
    found, new = [], sample("t5_bf16")
    for copy in (folder.with_name(f"golden-{step}") for step in range(last + 1)):
        run = tt.Run.load(copy)
        found.append(run.end_id == new.end_id)
        assert_same(run, new if found[-1] else sample("fp32"))
        toy_run().save(copy)  # which also clears away what the killed save left
        assert sorted(os.listdir(copy)) == ["README.md", "run.safetensors"]
        assert_same(tt.Run.load(copy), toy_run())
    assert (status, found[0], found[-1], found) == (0, False, True, sorted(found))


def before_call(owner, name, number, interruption, monkeypatch):
    """Runs `interruption` before that call of the function. The list says whether it came."""
    real, calls, came = getattr(owner, name), itertools.count(), []

    def interrupted(*arguments, **options):
        if not came and next(calls) == number:
            came.append(True)
            interruption()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, interrupted)
    return came


@pytest.mark.parametrize("job", ["load", "save"])
@pytest.mark.parametrize("function", ["stat", "lstat", "replace", "unlink"])
def test_a_save_in_the_middle_of_a_load_or_save_mixes_nothing(folder, job, function, monkeypatch):
    old, other, own = sample("fp32"), toy_run(steps=2), toy_run(steps=3)
    for number in itertools.count():
        copy = shutil.copytree(folder, folder.with_name(str(number)))
        came = before_call(os, function, number, lambda copy=copy: other.save(copy), monkeypatch)
        if job == "save":
            own.save(copy)
        run = tt.Run.load(copy)
        monkeypatch.undo()
        allowed = (other, own if job == "save" else old)
        assert_same(run, {each.max_new_tokens: each for each in allowed}[run.max_new_tokens])
        if not came:
            break
        assert sorted(os.listdir(copy)) == ["README.md", "run.safetensors"]


def test_two_writers_and_a_reader_at_once(folder):
    runs = {run.max_new_tokens: run for run in (sample("fp32"), toy_run(steps=2), toy_run(steps=3))}
    with ThreadPoolExecutor() as pool:
        writers = [
            pool.submit(lambda n=n: [runs[n].save(folder) for _ in range(20)]) for n in (2, 3)
        ]
        while not all(writer.done() for writer in writers):
            run = tt.Run.load(folder)
            assert_same(run, runs[run.max_new_tokens])
    assert [writer.exception() for writer in writers] == [None, None]
    assert sorted(os.listdir(folder)) == ["README.md", "run.safetensors"]
