"""The delayed launcher's two sides, while their folder has no room."""

import contextlib
import os
import resource
import threading
from pathlib import Path

from distcollect.launch import mailbox
from distcollect.launch.base import Job, State
from distcollect.process.surroundings import Surroundings
from tests.helpers import until
from tests.launch.fake_slurm import queue_line


@contextlib.contextmanager
def no_room():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def answering(server, folder):
    def serve():
        while not done.wait(0.01):
            server.answer(os.listdir(folder))

    done, thread = threading.Event(), threading.Thread(target=serve)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_the_job_goes_on_and_cancels_later(fake_slurm, tmp_path):
    fake_slurm.prints("squeue", queue_line(2, "RUNNING"))
    with answering(mailbox.MailboxServer(tmp_path), tmp_path):
        launcher = mailbox.MailboxLauncher(tmp_path, tmp_path, {}, at_start=Surroundings.capture())
        with no_room():
            launcher.stop(Job("1", None))
            unknown = launcher.poll([Job("2", None)])
        assert unknown == {} and launcher.poll([Job("2", None)])["2"].state is State.RUNNING
    assert [call[-1] for call in fake_slurm.calls("scancel")] == ["1"]


def test_the_login_host_answers_later(tmp_path):
    server, opened = mailbox.MailboxServer(tmp_path), []

    def open_launcher():
        opened.append(mailbox.MailboxLauncher(tmp_path, tmp_path, {}, at_start=Surroundings.capture()))

    (job := threading.Thread(target=open_launcher, daemon=True)).start()
    [request] = until(lambda: [path.name for path in Path().glob("*.request")])
    with no_room():
        server.answer([request])
    with answering(server, tmp_path):
        job.join(20)
    assert len(opened) == 1
